"""How far an iterator has got, read from the iterator itself.

Most iterators are brought back by drawing from them again. This is for the rest: one that is advanced where no draw is
counted, as in a hook, and a generator that has drawn more random numbers than a checkpoint keeps states for. A
generator's state is its variables, the `yield` that it waits at, and the iterators of its open loops.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import gc
import inspect
import itertools
import sys
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils import data

from . import fingerprint
from .objects.looking import is_a

FINISHED = "finished"
_MOST_DRAWS = 2**22
_SOURCES: tuple[Iterable[object], ...] = (
    [],
    (),
    "",
    "é",
    b"",
    {},
    {}.items(),
    {}.values(),
    set(),
    range(0),
    range(2**70),
)
_SIZED: set[object] = {*(type(iter(source)) for source in _SOURCES), type(reversed([])), reversed}
_COUNTING = (enumerate, itertools.cycle, itertools.islice)
_WRAPPING = (zip, map, filter, itertools.chain, itertools.starmap, itertools.zip_longest, itertools.takewhile)


def is_generator(iterator: object) -> bool:
    return type(iterator) is types.GeneratorType


def is_simple(iterator: object) -> bool:
    """Whether its position is its own, and drawing from it runs no code."""
    cls = type(iterator)
    return cls in _SIZED or cls in (itertools.count, itertools.repeat) or cls.__name__ == "iterator"


def is_pure(iterator: object) -> bool:
    """Whether `seek` may draw from it."""
    return is_simple(iterator) or (type(iterator) in (*_COUNTING, *_WRAPPING) and all(map(is_pure, inner(iterator))))


def position(iterator: Any) -> object:
    """As JSON has it; None if it cannot be read. That of a pure iterator covers the ones inside it."""
    cls = type(iterator)
    if cls is types.GeneratorType:
        frame = iterator.gi_frame
        return sum(at <= frame.f_lasti for at in _yields(iterator.gi_code)) if frame else FINISHED
    if cls in (itertools.count, itertools.repeat):
        return repr(iterator).rpartition(", ")[2] if cls is itertools.repeat else repr(iterator)
    if is_simple(iterator):
        left = iterator.__length_hint__()
        return 0 if not left else iterator.__reduce__()[2] + 1 if _has_index(iterator) else -left
    if _is_of_a_loader(iterator):
        return [iterator._num_yielded, 0 if inner(iterator) else _order(iterator._sampler_iter)]
    own = _count(iterator) if cls in _COUNTING else 0 if cls in _WRAPPING else None
    parts = [position(part) for part in inner(iterator)] if is_pure(iterator) else []
    return None if own is None or None in parts else [own, *parts]


def items_digest(iterator: Any) -> int:
    """Of the lists that a pure iterator goes through."""
    if not is_simple(iterator):
        return sum(map(items_digest, inner(iterator)))
    has_items = _has_index(iterator) and iterator.__length_hint__()
    return fingerprint.digest(iterator.__reduce__()[1][0]) if has_items else 0


def seek(iterator: Any, wanted: object) -> bool:
    """Draw until it is there. A generator only has to reach the same `yield`, since its variables are restored."""
    if is_generator(iterator) and wanted == FINISHED:
        iterator.close()
    most = _MOST_DRAWS if is_pure(iterator) else 8 if is_generator(iterator) else 0
    for _ in range(most):
        if position(iterator) == wanted or next(iterator, _END) is _END:
            break
    return bool(position(iterator) == wanted)


def inner(iterator: Any) -> list[object]:
    """The iterators that it draws from."""
    if _is_of_a_loader(iterator):
        sampler = getattr(iterator._index_sampler, "sampler", iterator._index_sampler)
        is_stock = type(sampler).__module__.startswith("torch.")
        stream = getattr(getattr(iterator, "_dataset_fetcher", None), "dataset_iter", None)
        return [stream] if stream else [] if is_stock else [iterator._sampler_iter]
    held = gc.get_referents(iterator)
    held += [part for item in held if inspect.isframe(item) for part in gc.get_referents(item)]
    if type(iterator) in _WRAPPING:
        held += [part for item in held if type(item) is tuple for part in item]
    return list({id(part): part for part in held if hasattr(type(part), "__next__")}.values())


def has_workers(iterator: object) -> bool:
    """They hold batches that were ordered earlier, which restoring a sampler does not change."""
    return (
        bool(getattr(iterator, "_workers", None))
        if _is_of_a_loader(iterator)
        else any(map(has_workers, inner(iterator)))
    )


def variables(generator: Any) -> dict[str, Any]:
    """Those that it assigns. An argument that it only reads may be one that the user has since changed."""
    frame = generator.gi_frame
    if frame is None or str(frame.f_globals.get("__name__")).startswith(("tqdm", "fastprogress")):
        return {}
    assigned = _assigned(generator.gi_code)
    return {
        name: value
        for name, value in frame.f_locals.items()
        if not hasattr(type(value), "__next__") and (name in assigned or not is_a(value, int | float | str))
    }


def assign(generator: Any, values: Mapping[str, object]) -> None:
    frame = generator.gi_frame
    frame.f_locals.update(values)
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


_END = object()


def _is_of_a_loader(iterator: object) -> bool:
    return is_a(iterator, data.dataloader._BaseDataLoaderIter)


def _has_index(iterator: object) -> bool:
    return type(iterator).__name__ in ("list_iterator", "tuple_iterator", "iterator")


def _order(iterator: object) -> int:
    """A digest of the order that a stock sampler has drawn."""
    return items_digest(iterator) if is_simple(iterator) else sum(map(_order, inner(iterator)))


def _count(iterator: Any) -> object:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            reduced = iterator.__reduce__()
        except TypeError:  # Python 3.14 has taken this from itertools
            return None
    if type(iterator) is enumerate:
        return reduced[1][1]
    if type(iterator) is itertools.islice:
        return reduced[2]
    saved, is_repeating = reduced[2]
    return [len(saved), reduced[1][0].__length_hint__() if is_repeating and is_simple(reduced[1][0]) else -1]


@functools.lru_cache(maxsize=256)
def _yields(code: types.CodeType) -> list[int]:
    return [step.offset for step in dis.get_instructions(code) if step.opname == "YIELD_VALUE"]


@functools.lru_cache(maxsize=256)
def _assigned(code: types.CodeType) -> frozenset[str]:
    def names(step: dis.Instruction) -> Iterator[str]:
        yield from step.argval if is_a(step.argval, tuple) else [step.argval]

    stores = (step for step in dis.get_instructions(code) if "STORE_FAST" in step.opname or "DEREF" in step.opname)
    return frozenset(name for step in stores if "STORE" in step.opname for name in names(step))
