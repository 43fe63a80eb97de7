"""Pickles a notebook's objects for another process.

Beyond cloudpickle: an object that both sides have travels as a token; functions keep the notebook as their
globals; tensors keep their shared memory, gradients and hooks; and what cannot travel stays behind, by name.
"""

from __future__ import annotations

import collections
import contextlib
import io
import pickle
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from .._owner import is_our_file
from .._state import kinds, randomness, sharded
from .._state.kinds import SCALARS, Kind
from .memory import Memories
from .reducers import Reducers

_TRIED_WHOLE = (Kind.IGNORED, Kind.ITERATOR)  # half of one would be of no use
_NEVER_TRAVEL = ("tqdm", "ipywidgets", "fastprogress", "rich")
_MOST_RETRIES = 40


@dataclass(frozen=True)
class StayedBehind:
    """Stands where an object was that could not leave its process."""

    what: str


@dataclass
class Parcel:
    names: list[str]
    data: bytes
    buffers: list[Any]
    left: dict[str, list[str]]  # for each name, the classes of what stayed behind


@dataclass
class Packing:
    namespace: dict[str, Any]
    tokens: Mapping[int, object] = field(default_factory=dict)  # by id, for what the other side has too
    watched: Collection[int] = ()  # ids; those of them that travel are noted in `met`
    follows_globals: Callable[[str], bool] = lambda name: False  # whether to add a variable that a function uses
    arrays: Collection[Any] = ()  # those that tensors may have been made from
    compacts: bool = False  # a small view leaves the rest of its memory behind
    shard_names: Mapping[tuple[Any, ...], str] | None = None  # given by a rank, whose distributed wrappers come off
    met: set[int] = field(default_factory=set)
    culprits: dict[int, object] = field(default_factory=dict)  # objects, and classes, that pickling has failed on

    def pack(self, parts: Mapping[str, Any], last: Callable[[], Mapping[str, Any]] = dict) -> Parcel:
        """The parts from `last` may depend on `met`."""
        for _ in range(_MOST_RETRIES):
            packer = _Packer(self)
            self.met.clear()
            try:
                packer.add(parts)
                while more := sorted(packer.reducers.globals & self.namespace.keys() - {*packer.parcel.names}):
                    packer.reducers.globals = set()
                    packer.add({name: self.namespace[name] for name in more if self.follows_globals(name)})
                packer.add(last())
            except Exception as error:
                failure, culprit = error, packer.latest
                if culprit is None or isinstance(error, MemoryError):
                    break
                # One without attributes fails for what it is, not for what it holds.
                culprit = culprit if hasattr(culprit, "__dict__") else type(culprit)
                self.culprits[id(culprit)] = culprit
            else:
                return packer.finish()
        raise pickle.PicklingError(f"`{packer.parcel.names[-1]}` cannot be pickled: {failure}")


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, packing: Packing, *, is_trial: bool = False) -> None:
        self.parcel, self._file = Parcel([], b"", [], {}), io.BytesIO()
        super().__init__(self._file, 5, self.parcel.buffers.append)
        self.reducers = Reducers(
            packing.namespace,
            Memories(packing.arrays, compacts=packing.compacts),
            unwraps=packing.shard_names is not None,
        )
        self.latest: object = None
        self._packing, self._is_trial = packing, is_trial
        self._own = {id(value): name for name, value in _each_process_has(packing.namespace).items()}
        self._passed: dict[int, object] = {}

    def add(self, parts: Mapping[str, Any]) -> None:
        for name, value in parts.items():
            self.parcel.names.append(name)
            self.dump(value)

    def finish(self) -> Parcel:
        self.parcel.data = self._file.getvalue()
        self.parcel.left = {name: list(dict.fromkeys(left)) for name, left in self.parcel.left.items()}
        return self.parcel

    def persistent_id(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return None
        key, packing = id(value), self._packing
        if key in self._own:
            return "own", self._own[key]
        if key in packing.tokens:
            return "shared", packing.tokens[key]
        if type(value) is _ShardName:
            return "sharded", value.name
        if self._is_trial:
            self._passed[key] = value
        elif key not in self._passed and self._stays(value):
            self.parcel.left.setdefault(self.parcel.names[-1], []).append(type(value).__name__)
            return "left", type(value).__name__
        elif key in packing.watched:
            packing.met.add(key)
        return None

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        if sharded.is_sharded(value) and self._packing.shard_names:
            return self.reducers.tensor(value, _ShardName(self._packing.shard_names[sharded.identity(value)]))
        reduced = self.reducers.reduce(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced

    def _stays(self, value: Any) -> bool:
        packing, kind = self._packing, kinds.kind_of(value)
        if id(value) in packing.culprits or (id(type(value)) in packing.culprits and not hasattr(value, "__dict__")):
            return True
        if kind is Kind.CODE:
            code = getattr(value, "__code__", None)
            return bool(code and "<locals>" in getattr(code, "co_qualname", "") and is_our_file(code.co_filename))
        if kind is Kind.FILE:
            return not isinstance(value, io.BytesIO | io.StringIO)
        if sharded.is_sharded(value):
            return sharded.identity(value) not in (packing.shard_names or ())
        module = str(type(value).__module__)
        if module.startswith(_NEVER_TRAVEL) or self.reducers.belongs_to_the_rank(value):
            return True
        is_ours = module.startswith(str(__package__))
        return kind in _TRIED_WHOLE and not is_ours and not isinstance(value, weakref.ref) and not self._passes(value)

    def _passes(self, value: object) -> bool:
        trial = _Packer(self._packing, is_trial=True)
        with contextlib.suppress(Exception):
            trial.dump(value)
            self._passed |= trial._passed
            self._packing.met.update(key for key in trial._passed if key in self._packing.watched)
            return True
        return False


@dataclass
class _ShardName:
    name: str


def unpack(
    parcel: Parcel,
    namespace: dict[str, Any],
    shared: Callable[[Any], object],
    read_shards: Callable[[str], object] | None = None,
) -> Iterator[tuple[str, Any]]:
    own = _each_process_has(namespace)
    finders: dict[str, Any] = {"own": own.__getitem__, "shared": shared, "sharded": read_shards, "left": StayedBehind}

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, token: Any) -> Any:
            return finders[token[0]](token[1])

    unpacker = Unpacker(io.BytesIO(parcel.data), buffers=parcel.buffers)
    for name in parcel.names:
        try:
            yield name, unpacker.load()
        except Exception as error:
            raise pickle.UnpicklingError(f"`{name}` cannot be unpickled: {type(error).__name__}: {error}") from error


def _each_process_has(namespace: dict[str, Any]) -> dict[str, object]:
    generators = {name: one for name, one in randomness.global_generators().items() if not name.startswith("cuda")}
    own = {"namespace": namespace, "stdout": sys.stdout, "stderr": sys.stderr} | generators
    return collections.defaultdict(lambda: StayedBehind("generator"), own)
