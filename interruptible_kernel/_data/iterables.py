"""Looks inside iterables without drawing from them: what they wrap, how long they are, and what they give."""

from __future__ import annotations

import csv
import dis
import functools
import gc
import io
import itertools
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from .._state.objects import kinds, members, values
from .._state.objects.kinds import Kind
from .._state.objects.looking import is_a
from . import lengths, loaders

TRANSPARENT = (enumerate, zip, itertools.islice, reversed)
_SIMPLE_SOURCES: tuple[Iterable[object], ...] = (
    [],
    (),
    range(0),
    range(2**70),
    "",
    "é",
    {},
    {}.items(),
    {}.values(),
    set(),
)
_SIMPLE = {type(iter(source)) for source in _SIMPLE_SOURCES} | {itertools.count, itertools.product, itertools.repeat}
_FILES = (io.TextIOWrapper, io.BufferedReader, io.StringIO, io.BytesIO)
_CSV_READER = type(csv.reader(()))
# The frameworks' iterators that hand on each batch, and keep none but the next.
_HANDING_ON = re.compile(
    r"accelerate\.data_loader:DataLoaderShard\.__iter__"
    r"|(lightning\.pytorch|pytorch_lightning)\.(loops\.fetchers|utilities\.combined_loader):.*"
    r"|keras\.src\.(trainers\.epoch_iterator|backend\.torch\.trainer):(Torch)?EpochIterator.*"
    r"|interruptible_kernel\._frameworks\..*:_Batches"
)


class Proxy:
    """Stands in for one of the user's iterators."""

    _iterator: Iterator[object]


def fixed_parts(iterator: Any) -> list[object] | None:
    """The iterators that a started one is made of, or None if any of them might draw random numbers later."""
    cls = type(iterator)
    if cls in _SIMPLE or is_a(iterator, Proxy) or (cls.__name__ == "iterator" and _is_over_data(iterator)):
        return [iterator]
    if loaders.is_loader_iterator(iterator):
        return [iterator] if loaders.has_fixed_order(iterator) else None
    if cls in TRANSPARENT or cls is itertools.cycle:
        referents = gc.get_referents(iterator)
    elif cls is types.GeneratorType and iterator.gi_frame and _is_progress_bar(iterator):
        referents = loaders.referents(iterator)
    else:
        return None
    flat = [part for item in referents for part in (item if type(item) is tuple else [item])]
    inner = [fixed_parts(part) for part in flat if hasattr(type(part), "__next__")]
    return None if None in inner else [iterator, *(part for parts in inner for part in parts or ())]


def uses_no_random_numbers(iterator: Any) -> bool:
    """Whether it only goes through a container or reads a file."""
    cls = type(iterator)
    if cls in _SIMPLE or cls in _FILES or is_a(iterator, Proxy):  # a proxy keeps its own record
        return True
    if cls.__name__ == "iterator":
        return _is_over_data(iterator)
    if cls is csv.DictReader:
        return uses_no_random_numbers(iterator.reader)
    if cls not in TRANSPARENT and cls is not _CSV_READER:
        return False
    flat = [part for item in gc.get_referents(iterator) for part in (item if type(item) is tuple else [item])]
    return all(uses_no_random_numbers(part) for part in flat if hasattr(type(part), "__next__"))


def as_it_stands(iterator: Iterator[object]) -> Iterator[object]:
    """For another `for` to go on with it. A Python class's `__iter__` may rewind it, or be missing."""
    is_native = type(getattr(type(iterator), "__iter__", None)) is types.WrapperDescriptorType
    return iterator if is_native else map(next, itertools.repeat(iterator))


def passed_on(iterator: Any, depth: int = 0) -> list[object]:
    """The loaders' iterators whose batches come through it with no code that looks at them."""
    if loaders.is_loader_iterator(iterator):
        return [iterator]
    held: Iterable[object] = ()
    if type(iterator) is types.GeneratorType and iterator.gi_frame:
        name = f"{iterator.gi_frame.f_globals.get('__name__')}:{iterator.gi_code.co_qualname}"
        if _is_progress_bar(iterator) or _HANDING_ON.fullmatch(name):
            held = loaders.referents(iterator)
        elif _only_yields_its_items(iterator.gi_code, iterator.gi_frame.f_lasti):
            held = [one for one in loaders.referents(iterator) if hasattr(type(one), "__next__")][-1:]  # innermost
    elif type(iterator) in TRANSPARENT:
        held = gc.get_referents(iterator)
    elif _HANDING_ON.fullmatch(values.name_of(type(iterator))):
        held = members.attributes(iterator).values()
    flat = [part for item in held for part in (item[:64] if is_a(item, tuple | list) else [item])]
    inner = [part for part in flat if hasattr(type(part), "__next__") and depth < 8]
    return list({id(one): one for part in inner for one in passed_on(part, depth + 1)}.values())


@functools.lru_cache(maxsize=256)
def _only_yields_its_items(code: types.CodeType, offset: int) -> bool:
    """Whether it waits at `yield from loader`, or in `for batch in loader: yield batch` with no other use of it."""
    steps = list(dis.get_instructions(code))
    yields = (place for place, step in enumerate(steps) if step.opname == "YIELD_VALUE" and step.offset <= offset)
    at = max(yields, default=0)
    before = " ".join(step.opname for step in steps[max(0, at - 3) : at])
    if before.endswith("SEND"):
        return True
    names = [name for step in steps if "FAST" in step.opname or "DEREF" in step.opname for name in _names_of(step)]
    if not re.search(r"FOR_ITER STORE_FAST[ _]LOAD_FAST(_BORROW)?$", before):
        return False
    used = {name for step in steps[at - 2 : at] if "FAST" in step.opname for name in _names_of(step)}
    return len(used) == 1 and names.count(*used) == 2


def _names_of(step: dis.Instruction) -> Iterable[str]:
    return step.argval if is_a(step.argval, tuple) else [step.argval]


def _is_over_data(iterator: object) -> bool:
    return all(kinds.kind_of(source) in (Kind.ARRAY, Kind.TENSOR) for source in gc.get_referents(iterator))


def _is_progress_bar(generator: Any) -> bool:
    return str(generator.gi_frame.f_globals.get("__name__")).startswith(("tqdm", "fastprogress"))


def is_untouched(item: Any, depth: int = 0) -> bool:
    """Whether the latest item is still as it was drawn: a step may normalise its batch in place."""
    kind = kinds.kind_of(item)
    if kind is Kind.TENSOR:
        return not item.is_inference() and item._version == 0
    if kind in (Kind.SEQUENCE, Kind.MAPPING) and depth < 3 and len(item) < 100:
        return all(is_untouched(part, depth + 1) for part in members.parts(item, kind).values())
    return kind in (Kind.SCALAR, Kind.VALUE, Kind.ARRAY)


def may_be_state(item: object, is_in_memory: bool, depth: int = 0) -> bool:
    """As in `for net, history in zip(nets, histories)`: it changes with the run, and is saved in its own right."""
    kind = kinds.kind_of(item)
    if is_a(item, tuple) and depth < 3:
        return any(may_be_state(part, is_in_memory, depth + 1) for part in item[:32])
    if is_in_memory:
        return kind not in (Kind.SCALAR, Kind.VALUE)
    return kind in (Kind.MODULE, Kind.PROTOCOL) or kinds.is_optimizer_or_scheduler(item)


def sources_of(iterable: object, depth: int = 0) -> Iterator[Any]:
    """The iterable, and what it wraps."""
    yield iterable
    if depth > 3:
        return
    if is_a(iterable, Proxy):
        inner: list[object] = [iterable._iterator]
    elif type(iterable) in (*TRANSPARENT, itertools.cycle):
        inner = [p for item in gc.get_referents(iterable) for p in (item if type(item) is tuple else [item])]
        inner = [part for part in inner if hasattr(type(part), "__next__")]
    elif type(iterable) is types.GeneratorType and iterable.gi_frame and _is_progress_bar(iterable):
        inner = [iterable.gi_frame.f_locals.get("self")]
    else:
        inner = [vars(iterable).get("iterable")] if type(iterable).__module__.startswith("tqdm") else []
    for part in inner:
        yield from sources_of(part, depth + 1)


def length_of(iterable: object) -> int | None:
    """How many items a loop will get, where that can be told without drawing."""
    if type(iterable) is range and abs(iterable.stop - iterable.start) <= sys.maxsize:
        return len(iterable)
    sources = list(sources_of(iterable))
    if any(type(source) in (itertools.cycle, itertools.islice) for source in sources):
        return None
    return min((count for count in map(_length, sources) if count is not None), default=None)


def _length(source: Any) -> int | None:
    if type(source) not in _SIMPLE:
        return lengths.length(source)
    try:
        return int(source.__length_hint__())
    except (AttributeError, TypeError):  # it has no end
        return None
