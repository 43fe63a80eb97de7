"""Gives objects a name that holds in the next kernel, and remembers how they were when the run met them.

An object's origin is the path by which it was first reached: `loader.dataset.indices` for one from the set-up
cells, `7#opt.defaults` for one that the run's statement number 7 made. The same code makes the same origins,
which is how a checkpoint finds the object to restore in place.

Unchanged scalars are settings, which the user may edit before a resume. Unchanged data is an input: its checksum is
saved in its place. An edit that changes an object's path changes its origin, and then only its position can pair it.
"""

from __future__ import annotations

import collections
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _log
from .._devices import backends
from . import fingerprint
from .batches import MANY
from .checksum import DeviceUse, checksum, is_by_columns, is_on_disk
from .number_blocks import NumberBlocks
from .objects import hooks, kinds, members, native, sharded, user_code, views
from .objects.kinds import SCALARS, Kind
from .objects.looking import is_a
from .rebuilding import is_irreplaceable
from .samples import SMALL, is_bulk, is_index, is_long_text, is_mapped
from .settings import same, settings_among
from .walk import PLAIN_DATA, Visit, Walk

_COST_OF_AN_ITEM = 4096


def maker(origin: str) -> str:
    """The number of the statement that made the object, or nothing for one from the set-up."""
    number, found, _ = origin.partition("#")
    return number if found and number.isdecimal() else ""


def reference_to(value: object) -> Callable[[], object]:
    """Weak where possible: a loader's workers, say, have to end when the user's last reference does."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


@dataclass(eq=False)
class TrackedObject:
    """An object's origin, and how it was when the run first met it."""

    origin: str
    kind: Kind
    get: Callable[[], Any]
    editable: bool  # from the set-up cells, or from a statement that the user has changed
    settings: dict[str, Any] = field(default_factory=dict)
    left: dict[str, Any] | None = None  # the settings as the last run left them
    left_names: frozenset[str] = frozenset()  # and the names of all its parts
    is_input: bool = False
    shape: tuple[int, ...] | None = None  # of weights
    device: str = ""  # of a tensor, when it was met
    others: frozenset[str] | None = None  # the names of its parts that are not settings
    hooks: int = 0
    length: int | None = None  # of a list of objects
    is_watched: bool = False  # for change, by the next two
    _digest: int | None = None
    _unsummed: list[Any] | None = None  # a copy of a list of scalars, whose checksum can wait until it is needed
    _count: int | None = None  # of a list's items
    is_on_a_device: bool = False  # in part at least, as far as it has been read
    device_digest: int | None = None  # of the same contents, worked out there
    by_columns: bool = True  # how those two are taken
    version: int = 0
    ends: int | None = None  # a sum of a long deque's first and last items
    cost: int = 0  # of reading it again, in bytes of memory that take as long
    has_changed: bool = False  # once it is known to have, it is not read again
    items: list[Any] | None = None  # a long list's items in their first order
    sources: list[TrackedObject] = field(default_factory=list)

    @property
    def digest(self) -> int | None:
        """None if it cannot be read."""
        if (items := self._unsummed) is not None:
            self._digest, self._unsummed = checksum(items) if kinds.are_scalars(items) else None, None
        return self._digest

    def stamp(self, value: Any) -> None:
        self.is_watched, self.has_changed = True, False
        self.items = list(value) if self.is_input and isinstance(value, list) else None
        devices = DeviceUse()
        self._count, self.version = len(value) if type(value) is list else None, _version(value)
        can_wait = self._count and kinds.are_scalars(value[:: self._count // 64 + 1])
        self._unsummed = (self.items or list(value)) if can_wait else None
        self._digest = None if can_wait else self._checksum(value, devices)
        self._note_devices(value, devices)
        self.ends = None if self.is_on_a_device else _sum_of_the_ends(value)
        is_container = self.kind in (Kind.SEQUENCE, Kind.MAPPING)
        self.cost = _COST_OF_AN_ITEM * len(value) if is_container else fingerprint.byte_count(value)

    def sum_as(self, saved: int | None) -> None:
        """From now on take its sums as an older checkpoint did, item by item."""
        if is_by_columns(self.digest) and not is_by_columns(saved):
            self.by_columns, devices = False, DeviceUse()
            self._digest = self._checksum(value := self.get(), devices)
            self._note_devices(value, devices)

    def renew_stamp(self) -> None:
        """For a copy in another process, whose version counts from the start again."""
        self.version = _version(self.get())

    def may_be_unchanged(self) -> bool:
        """What can be told without reading it."""
        value = self.get()
        has_grown = self._count is not None and self.items is None and value is not None and self._count != len(value)
        return not (has_grown or self.has_changed) and self.version == _version(value) and self.digest is not None

    def is_unchanged(self, *, reads_devices: bool = True) -> bool:
        """Whether it holds what it held. A long list may have been shuffled: see `order`.

        Without `reads_devices`, which is for other threads, what has moved to a device gets a no for now.
        """
        value = self.get()
        if value is None or not self.is_watched:
            return value is None
        if not self.may_be_unchanged() or (self.ends is not None and self.ends != _sum_of_the_ends(value)):
            self.has_changed = True
            return False
        has_sums = reads_devices and self.device_digest is not None
        if has_sums and self.device_digest == self._checksum(value, DeviceUse(sums_there=True)):
            return True
        devices = DeviceUse(is_allowed=reads_devices)
        is_same = self.digest == self._checksum(value, devices)
        if devices.has_met_one and not reads_devices:
            self.is_on_a_device = True
            return False
        self.has_changed = not is_same
        if is_same:
            self._note_devices(value, devices)
        return is_same

    def order(self) -> list[int] | None:
        """Where each item of a long list came from; [] if none has moved, None if the items are others."""
        value = self.get()
        if self.items is None:
            return []
        if len(value) == len(self.items):
            moved = next(itertools.compress(value, map(operator.is_not, value, self.items)), self)
            if moved is self:
                return []
        elif not value or (len(value) > len(self.items) and type(value[-1]) in SCALARS):
            return None
        else:
            moved = value[-1]
        if not any(map(operator.is_, self.items, itertools.repeat(moved))):  # one new item settles it
            return None
        places = {id(item): place for place, item in enumerate(self.items)}
        order = [places.get(id(item), -1) for item in value]
        return None if -1 in order else order or None

    def _note_devices(self, value: object, devices: DeviceUse) -> None:
        self.is_on_a_device = devices.has_met_one
        is_worth_it = self.is_on_a_device and self.is_input
        self.device_digest = self._checksum(value, DeviceUse(sums_there=True)) if is_worth_it else None

    def _checksum(self, value: object, devices: DeviceUse) -> int | None:
        if self.kind is Kind.INSTANCE:
            return native_checksum(value, devices)
        if self.items is not None and members.extras(value, self.kind):
            return None  # the items' sum would not cover its attributes
        return checksum(value if self.items is None else self.items, devices, by_columns=self.by_columns)


def native_checksum(value: object, devices: DeviceUse | None = None) -> int | None:
    try:
        return checksum(native.contents(value), devices)
    except Exception:  # it cannot be pickled, which the encoder reports
        _log.ignored("reading native state")
        return None


def _sum_of_the_ends(value: Any) -> int | None:
    """It shows at once that a replay buffer has moved on."""
    is_long = type(value) is collections.deque and len(value) >= MANY
    return checksum([value[0], value[-1]], DeviceUse(is_allowed=False)) if is_long else None


def _version(value: object) -> int:
    if type(value) in (dict, collections.deque):  # not a list, which may have been cut down: see `order`
        return len(value)  # type: ignore[arg-type]
    return value._version if is_a(value, torch.Tensor) and not value.is_inference() else 0


@dataclass
class Findings:
    """What a walk came across."""

    objects: list[TrackedObject] = field(default_factory=list)  # new ones; they last as long as this list does
    globals: set[str] = field(default_factory=set)
    built: bool = False  # something that is more than plain data
    irreplaceable: bool = False  # something that a checkpoint alone could not make again
    learns: bool = False  # weights
    inputs: list[TrackedObject] = field(default_factory=list)


class ObjectRegistry:
    """The tracked objects of one run. It holds them weakly: each lasts as long as its maker's record."""

    def __init__(
        self, namespace: dict[str, object], excluded: frozenset[str] = frozenset(), *, skips_frozen: bool = False
    ) -> None:
        self.skips_frozen = skips_frozen
        self.namespace = namespace
        self.excluded = excluded
        self.parameter_shapes: set[tuple[int, ...]] = set()
        self.inherited: dict[int, TrackedObject] = {}  # from an earlier run of this kernel that is being resumed
        self.cell: types.CodeType | None = None  # which holds the code of the cell's own functions
        self.shard_names: dict[tuple[object, ...], str] = {}  # in the checkpoint last captured or restored
        self.number_blocks = NumberBlocks()
        self._by_id: weakref.WeakValueDictionary[int, TrackedObject] = weakref.WeakValueDictionary()
        self._by_origin: weakref.WeakValueDictionary[str, TrackedObject] = weakref.WeakValueDictionary()
        self._generators: weakref.WeakValueDictionary[str, TrackedObject] = weakref.WeakValueDictionary()

    def of(self, value: object) -> TrackedObject | None:
        tracked = self._by_id.get(id(value))
        return tracked if tracked and tracked.get() is value else None

    def at(self, origin: str) -> TrackedObject | None:
        return self._by_origin.get(origin)

    def register(self, tracked: TrackedObject) -> None:
        self._by_id[id(tracked.get())] = self._by_origin[tracked.origin] = tracked
        if tracked.kind is Kind.RANDOM:
            self._generators[tracked.origin] = tracked

    def forget(self, objects: Iterable[TrackedObject]) -> None:
        for tracked in objects:
            if self._by_id.get(id(tracked.get())) is tracked:
                del self._by_id[id(tracked.get())]
            self._by_origin.pop(tracked.origin, None)
            self._generators.pop(tracked.origin, None)

    def release(self, tracked: TrackedObject) -> None:
        """Treat an object that is held strongly as if it had died."""
        self.forget([tracked])
        tracked.get, tracked.items, tracked._unsummed = lambda: None, None, None

    def all(self) -> list[TrackedObject]:
        return list(self._by_id.values())

    def devices(self) -> set[torch.device]:
        """The accelerators that tracked tensors are on now."""
        tensors = [tracked.get() for tracked in self.all() if tracked.kind is Kind.TENSOR]
        return {one.device for one in tensors if one is not None and backends.is_accelerator(one.device)}

    def of_sharded_modules(self) -> list[TrackedObject]:
        known = list(self._by_id.values()) if "torch.distributed.fsdp" in sys.modules else []
        return [tracked for tracked in known if tracked.kind is Kind.MODULE and sharded.is_taken_over(tracked.get())]

    def inputs(self) -> list[TrackedObject]:
        return [tracked for tracked in list(self._by_origin.values()) if tracked.is_input and tracked.get() is not None]

    def generators(self) -> dict[str, Any]:
        if not self._generators:
            return {}
        return {
            f"={origin}": tracked.get()
            for origin, tracked in list(self._generators.items())
            if tracked.get() is not None
        }

    def track(
        self, roots: Mapping[str, object], prefix: str = "", *, editable: bool = True, older: Collection[int] = ()
    ) -> Findings:
        """Track what is new under the roots, and under the notebook's variables that their functions use."""
        walk = Walk(self.namespace, self.excluded, lambda value: id(value) in older or self.of(value))
        found, taken = Findings(globals=walk.globals), self._inherited_origins(roots)
        for value, kind, path, in_dataset in self._visits(walk, roots):
            if (kind in (Kind.SCALAR, Kind.VALUE) and not is_long_text(value)) or (
                kind is Kind.SEQUENCE and type(value) is tuple and not value
            ):
                continue
            origin = "0#" * (path in taken) + prefix + path
            tracked = self._inherit(value) or self._track(value, kind, origin, in_dataset, editable)
            self.register(tracked)
            found.objects.append(tracked)
            found.built |= tracked.is_input or kind not in PLAIN_DATA or is_mapped(value)
            found.irreplaceable |= is_irreplaceable(value, kind)
        return found

    def untracked(self, roots: Mapping[str, object], but_not: Collection[int] = ()) -> set[int]:
        """The ids of the objects under the roots that no statement is known to make."""

        def is_closed(value: object) -> bool:
            tracked = self.of(value)
            return id(value) in but_not or (
                tracked is not None
                and (
                    tracked.is_input
                    or type(value) in views.closed
                    or tracked.kind in (Kind.MODULE, Kind.CODE)
                    or kinds.is_optimizer_or_scheduler(value)
                )
            )

        return {id(value) for value, _, _, _ in self.reachable(roots, is_closed) if not self.of(value)}

    def inspect(self, roots: Mapping[str, object]) -> Findings:
        """Look for weights and inputs under the roots, tracking nothing."""
        walk = Walk(self.namespace, self.excluded)
        found = Findings(globals=walk.globals)
        for value, kind, _, _ in self._visits(walk, roots):
            tracked = self.of(value)
            if tracked and tracked.is_input:
                found.inputs.append(tracked)
            elif kind in (Kind.TENSOR, Kind.ARRAY):
                large = fingerprint.byte_count(value) > 16 * SMALL and not is_index(value)
                found.learns |= large or isinstance(value, torch.nn.Parameter) or getattr(value, "requires_grad", False)
        return found

    def reachable(self, roots: Mapping[str, object], skip: Callable[[object], object] | None = None) -> Iterator[Visit]:
        return self._visits(Walk(self.namespace, self.excluded, skip), roots)

    def globals_of(self, code: object) -> set[str]:
        return user_code.globals_of(code, self.namespace)

    def _visits(self, walk: Walk, roots: Mapping[str, object]) -> Iterator[Visit]:
        for visit in walk.under(roots):
            if visit.kind is Kind.MODULE:
                self._note_weights(visit.value)
            yield visit

    def _note_weights(self, module: torch.nn.Module) -> None:
        groups = (vars(module).get(group, {}) for group in ("_parameters", "_buffers"))  # its __init__ may be running
        for _, tensor in itertools.chain.from_iterable(group.items() for group in groups):
            if tensor is not None and not kinds.is_lazy(tensor):
                self.parameter_shapes.add(tuple(tensor.shape))

    def _inherited_origins(self, roots: Mapping[str, object]) -> set[str]:
        """Of the objects still in use. One that the set-up has made again leaves its origin to the new one."""
        reached = {id(visit.value) for visit in self.reachable(roots)} if self.inherited else set()
        return {tracked.origin for identity, tracked in self.inherited.items() if identity in reached}

    def _inherit(self, value: object) -> TrackedObject | None:
        tracked = self.inherited.get(id(value))
        if tracked is None or tracked.get() is not value:
            return None
        # Only what the user has changed since that run ended is an edit.
        now, left = settings_among(members.parts(value, tracked.kind)) if tracked.left else {}, tracked.left or {}
        tracked.settings |= {name: now[name] for name in now if name in left and not same(now[name], left[name])}
        if tracked.left is not None and tracked.others is not None:
            parts = members.parts(value, tracked.kind)
            added = {name: part for name, part in parts.items() if type(name) is str and name not in tracked.left_names}
            tracked.settings |= settings_among(added)
            tracked.others |= added.keys() - tracked.settings.keys()
        return tracked

    def _track(self, value: Any, kind: Kind, origin: str, in_dataset: bool, editable: bool) -> TrackedObject:
        tracked = TrackedObject(origin, kind, reference_to(value), editable)
        if kind is Kind.TENSOR:
            backends.refuse_if_deferred(value.device, origin.rpartition("#")[2])
            tracked.device = str(value.device)
        if kind in (Kind.TENSOR, Kind.ARRAY):
            if not self._is_weights(value):
                rows = value.shape[0] if value.ndim else 0
                large = fingerprint.byte_count(value) > SMALL or (in_dataset and rows >= 16)
                is_a_file = kind is Kind.ARRAY and is_on_disk(value)
                tracked.is_input = not value.flags.writeable if is_a_file else large and not is_index(value)
                if tracked.is_input or not is_a_file:
                    tracked.stamp(value)
            elif not (kinds.is_lazy(value) or value.is_nested):
                tracked.shape = tuple(value.shape)
                if self.skips_frozen and isinstance(value, torch.nn.Parameter) and not value.requires_grad:
                    tracked.is_input = True
                    tracked.stamp(value)
        elif kind is Kind.TABLE or is_long_text(value) or is_bulk(value, kind):
            first = next(iter(value), None) if kind is Kind.SEQUENCE else None
            tracked.is_input = not is_index(value) and not (torch.is_tensor(first) and self._is_weights(first))
            tracked.stamp(value)
        elif kind is Kind.SEQUENCE and not all(type(item) in SCALARS for item in value):
            tracked.length = len(value)
        elif kind is Kind.SEQUENCE or kinds.has_native_state(value):
            tracked.stamp(value)
        if kind is not Kind.SEQUENCE and not (tracked.is_watched and kind is Kind.MAPPING):
            parts = members.parts(value, kind)
            tracked.settings, tracked.hooks = settings_among(parts), len(hooks.of(value))
            tracked.others = frozenset(name for name in parts if type(name) is str) - tracked.settings.keys()
        return tracked

    def _is_weights(self, value: object) -> bool:
        if isinstance(value, torch.nn.Parameter) or getattr(value, "requires_grad", False):
            return True
        return (
            getattr(value, "is_nested", False)
            or kinds.is_lazy(value)
            or (torch.is_tensor(value) and tuple(value.shape) in self.parameter_shapes)
        )
