"""The state of every source of random numbers, as bytes."""

from __future__ import annotations

import array
import ctypes
import json
import random
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ..._devices import backends

States = dict[str, bytes]
_TWISTER_BYTES = random.Random.__mro__[1].__basicsize__ - object.__basicsize__


def global_generators() -> dict[str, Any]:
    found: dict[str, Any] = {"torch": torch.default_generator, "python": random.random.__self__}  # type: ignore[attr-defined]
    if "numpy" in sys.modules:
        found["numpy"] = sys.modules["numpy"].random.mtrand._rand
    return found | backends.generators()


def capture(generators: Mapping[str, Any]) -> States:
    return {name: state_of(generator) for name, generator in generators.items()}


def restore(states: States, generators: Mapping[str, Any]) -> None:
    for name, state in states.items():
        # Any write to a GPU's generator has cuDNN seed its recurrent dropout anew.
        if name in generators and not (_is_on_a_device(generators[name]) and state_of(generators[name]) == state):
            set_state(generators[name], state)


def wake(names: Iterable[str]) -> None:
    """Start the generators that saved states belong to, where this process has not needed them yet."""
    for kind in {name.partition(":")[0] for name in names}:
        backends.start(kind)


def branch_off(number: int) -> None:
    """Give the global generators streams of their own, which follow from their states and the number."""
    for generator in global_generators().values():
        seed = zlib.crc32(state_of(generator), number)
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        state = generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())
    if isinstance(generator, random.Random):
        version, words, gauss = generator.getstate()
        return _joined([version, gauss], array.array("I", words).tobytes())
    is_legacy = hasattr(generator, "get_state")
    numpy_state = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    words = numpy_state["state"].pop("key").tobytes() if numpy_state["bit_generator"] == "MT19937" else b""
    spawned = 0 if is_legacy else getattr(getattr(generator.bit_generator, "seed_seq", None), "n_children_spawned", 0)
    return _joined([numpy_state, spawned], words)


def set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        try:
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        except RuntimeError:
            if len(state) == len(state_of(generator)):
                raise
            generator.manual_seed(zlib.crc32(state))  # it is of another type of device, which the resume reports
        return
    text, _, words = state.partition(b"\0")
    first, second = json.loads(text)
    if isinstance(generator, random.Random):
        generator.setstate((first, tuple(array.array("I", words)), second))
        return
    if words:
        first["state"]["key"] = sys.modules["numpy"].frombuffer(words, "uint32")
    if hasattr(generator, "set_state"):
        generator.set_state(first)
        return
    generator.bit_generator.state = first
    if second:
        sequence = generator.bit_generator.seed_seq
        sequence.spawn(max(0, second - sequence.n_children_spawned))


def new_generator(class_name: str, state: bytes, device: str) -> object:
    if class_name.startswith("torch"):
        return torch.Generator(device)
    if not class_name.startswith("numpy"):
        return random.Random()
    import numpy

    algorithm = getattr(numpy.random, json.loads(state.partition(b"\0")[0])[0]["bit_generator"])
    if not issubclass(algorithm, numpy.random.BitGenerator):
        raise ValueError(f"{algorithm} is no bit generator")
    return (numpy.random.RandomState if class_name.endswith("RandomState") else numpy.random.Generator)(algorithm())


class Probe:
    """Notes a generator's state many times faster than `state_of`, for use on every draw of a stream."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator
        self.read: Callable[[], Any] = lambda: state_of(generator)
        self._is_raw = False
        self._reading, self._state = None, b""
        if isinstance(generator, random.Random) and type(generator).getstate is random.Random.getstate:
            memory = _memory(id(generator) + object.__basicsize__, _TWISTER_BYTES)
            self.read = lambda: (memory.raw, generator.gauss_next)  # type: ignore[attr-defined]
        elif type(bits := getattr(generator, "_bit_generator", None)).__name__ == "MT19937":
            memory, self._is_raw = _memory(bits.ctypes.state_address, 625 * 4), True  # type: ignore[union-attr]
            self.read = lambda: memory.raw

    def may_miss_a_change(self, state: bytes) -> bool:
        """NumPy keeps a spare normal deviate outside the memory that is read, and using it up moves nothing."""
        return self._is_raw and state.find(b'"has_gauss": 1', 0, 120) >= 0

    def state(self) -> bytes:
        """Python and NumPy are slow to give their states, and most lines use neither."""
        if (reading := self.read()) != self._reading:
            self._state = state_of(self.generator) if self._is_raw else self.as_state(reading)
            self._reading = None if self.may_miss_a_change(self._state) else reading
        return self._state

    def as_state(self, reading: Any) -> bytes:
        if self._is_raw:
            position = int.from_bytes(reading[-4:], sys.byteorder)
            state = {"bit_generator": "MT19937", "state": {"pos": position}, "has_gauss": 0, "gauss": 0.0}
            return _joined([state, 0], reading[:-4])
        if isinstance(reading, tuple):
            memory, gauss = reading  # it has the position first, and `getstate` has that last
            return _joined([random.Random.VERSION, gauss], memory[4 : 625 * 4] + memory[:4])
        return bytes(reading)

    def stride(self, before: Any, after: Any) -> int:
        """How far a Mersenne Twister moved within its block: a reshuffle stands out from an ordinary draw."""
        where = slice(-4, None) if self._is_raw else slice(8, 12)
        if isinstance(before, tuple):
            before, after, where = before[0], after[0], slice(4)
        return (int.from_bytes(after[where], "little") - int.from_bytes(before[where], "little")) % 624


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


def _is_on_a_device(generator: object) -> bool:
    return isinstance(generator, torch.Generator) and generator.device.type != "cpu"


def _joined(header: object, words: bytes) -> bytes:
    return json.dumps(header, default=lambda value: value.tolist()).encode() + b"\0" + words
