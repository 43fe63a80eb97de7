"""A copy of what some statements can reach, made before they run, so that what they did can be undone.

It may be made on every step, so the objects are found once and then only copied again. Weights and large data are not
copied at all: their version counters and a few of their values are noted, which shows an update but cannot undo it.
A large tensor that is changed through `.data`, and not in its first values, goes unnoticed.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from .. import _log
from .._devices import transfers
from .._replay.undo import restorer_of
from .._state import fingerprint
from .._state.checksum import checksum, is_on_disk
from .._state.object_registry import ObjectRegistry, TrackedObject, native_checksum
from .._state.objects import kinds, members
from .._state.objects.kinds import Kind
from .._state.objects.looking import has_a_dict, is_a
from .._state.walk import Visit
from .written_lines import FileEnd, files_behind

_ROOM = 2**24  # bytes of data that one image copies
_SAMPLED = 4  # values of each tensor that is not copied
_HAS_TABLES = (Kind.MODULE, Kind.INSTANCE, Kind.PROTOCOL, Kind.ITERATOR)
_NEVER_CHANGES = (Kind.SCALAR, Kind.VALUE, Kind.IGNORED, Kind.FILE, Kind.RANDOM)  # a restore point has the generators


class BeforeImage:
    """Call `take` just before the statements, as often as they run."""

    def __init__(self, registry: ObjectRegistry, roots: Mapping[str, object], covered: Collection[int] = ()) -> None:
        """`covered` has the ids of the objects that an earlier image holds."""
        self.objects: dict[int, object] = {}
        self._registry, self._room = registry, _ROOM
        self._tables: list[dict[Any, object]] = []  # plain dicts, which most objects come down to
        self._others: list[object] = []
        self._copied, self._sampled = _Tensors(), _Tensors()
        self._watched: list[tuple[str, torch.Tensor]] = []
        self._weights: list[tuple[str, torch.Tensor]] = []
        self._summed: list[tuple[str, Callable[[], object]]] = []
        self._inputs: list[tuple[str, TrackedObject]] = []
        self._files: list[FileEnd] = []
        self._moments: set[int] = set()
        with torch.inference_mode(False):
            for visit in registry.reachable(roots, lambda value: id(value) in covered):
                self.objects[id(visit.value)] = visit.value
                self._add(visit)
        self._watched = self._weights + self._watched

    def take(self) -> None:
        self._contents = list(map(dict.copy, self._tables))
        self._restorers = list(map(restorer_of, self._others))
        self._sums = [read() for _, read in self._summed]
        self._versions = [tensor._version for _, tensor in self._watched]
        self._grads = [None if (g := one.grad) is None else (weakref.ref(g), g._version) for _, one in self._weights]
        self._copied.copy()
        self._sampled.copy()
        for end in self._files:
            end.take()

    def cut_files_back(self) -> None:
        for end in self._files:
            end.cut_back()

    def has_new_weights(self, *, reads_them: bool) -> bool:
        """Reading them waits for their device. It shows the updates that leave no mark on the version."""
        if not self._weights:
            return False
        is_marked = any(one._version != old for (_, one), old in zip(self._weights, self._versions, strict=False))
        return is_marked or (reads_them and any(one.requires_grad for one in self._sampled.changed()))

    def has_new_gradients(self) -> bool:
        grads = zip((weight.grad for _, weight in self._weights), self._grads, strict=True)
        return any(now is not None and (old is None or old[0]() is not now) for now, old in grads)

    def lost(self) -> list[str]:
        """The paths of what has changed since `take`, and cannot be put back."""
        changed = set(map(id, self._sampled.changed()))
        versions = zip(self._watched, self._versions, strict=True)
        paths = [path for (path, one), old in versions if one._version != old or id(one) in changed]
        paths += [path for (path, read), old in zip(self._summed, self._sums, strict=True) if read() != old]
        paths += [path for path, tracked in self._inputs if not tracked.is_unchanged()]
        grads = zip(self._weights, self._grads, strict=True)
        return paths + [f"{path}.grad" for (path, weight), old in grads if _was_added_to(weight.grad, old)]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Puts the objects back as they were, for the length of the block."""
        for tracked in filter(None, map(self._registry.of, self._others)):
            if tracked.is_input:
                tracked.is_unchanged()  # if it is not, it is stored: a resume in this kernel will find it changed
        contents, restorers = list(map(dict.copy, self._tables)), list(map(restorer_of, self._others))
        grads = [weight.grad for _, weight in self._weights]
        with torch.inference_mode(False), torch.no_grad():
            self._put(self._contents, self._restorers)
            self._copied.exchange()
            for (_, weight), old in zip(self._weights, self._grads, strict=True):
                if old is None or old[0]() is not weight.grad:
                    weight.grad = None  # the same statements will clear it, or make it, again
        try:
            yield
        finally:
            with torch.inference_mode(False), torch.no_grad():
                self._put(contents, restorers)
                self._copied.exchange()
                for (_, weight), grad in zip(self._weights, grads, strict=True):
                    weight.grad = grad

    def _put(self, contents: list[dict[Any, object]], restorers: list[Callable[[], object] | None]) -> None:
        for table, old in zip(self._tables, contents, strict=True):
            for key in table.keys() - old.keys():
                del table[key]
            table.update(old)
            if list(table) != list(old):
                table.clear()
                table.update(old)
        for restore in filter(None, restorers):
            restore()

    def _add(self, visit: Visit) -> None:
        value, kind, path, _ = visit
        if kind is Kind.TENSOR:
            self._add_tensor(value, path)
        elif kind in (Kind.ARRAY, Kind.TABLE):
            self._add_data(value, kind, path)
        elif kind in (Kind.FILE, Kind.IGNORED):
            self._files += map(FileEnd, files_behind(value))
        elif type(value) is dict:
            self._tables.append(value)
        elif kind in _HAS_TABLES and has_a_dict(value) and not _has_slots(value) and type(own := vars(value)) is dict:
            self._add_attributes(value, kind, own)
        elif may_change(value, kind):
            self._others.append(value)
        if kinds.has_native_state(value):
            self._summed.append((path, functools.partial(native_checksum, value)))

    def _add_attributes(self, value: object, kind: Kind, own: dict[str, Any]) -> None:
        self._tables.append(own)
        for table in (own.get("_buffers"), own.get("_parameters"), own.get("_modules")) if kind is Kind.MODULE else ():
            if type(table) is dict and table:
                self._tables.append(table)
            elif table:
                self._others.append(table)
        if is_a(value, torch.optim.Optimizer):  # they change only with the weights
            moments = (one for state in value.state.values() if type(state) is dict for one in state.values())
            self._moments.update(id(one) for one in moments if torch.is_tensor(one))

    def _add_tensor(self, tensor: torch.Tensor, path: str) -> None:
        if kinds.is_lazy(tensor) or tensor.is_inference() or tensor.is_meta or id(tensor) in self._moments:
            return
        is_weights, tracked = tensor.requires_grad and tensor.is_leaf, self._registry.of(tensor)
        is_plain = type(tensor.data) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
        is_plain = is_plain and tensor.is_contiguous() and not (tensor.is_quantized or tensor.is_conj())
        is_fixed = isinstance(tensor, torch.nn.Parameter) or (tracked and tracked.is_input)
        if is_plain and not (tensor.requires_grad or is_fixed) and self._has_room_for(tensor):
            self._copied.add(tensor, tensor.data)
            return
        (self._weights if is_weights else self._watched).append((path, tensor))
        if is_plain:
            self._sampled.add(tensor, tensor.data.view(-1)[:_SAMPLED])

    def _add_data(self, data: Any, kind: Kind, path: str) -> None:
        if kind is Kind.ARRAY and (is_on_disk(data) or not data.flags.writeable):
            return
        tracked = self._registry.of(data)
        if tracked and tracked.is_input and not tracked.has_changed and fingerprint.byte_count(data) > _ROOM // 16:
            self._inputs.append((path, tracked))
        elif self._has_room_for(data):
            self._others.append(data)
        else:
            self._summed.append((path, functools.partial(checksum, data)))

    def _has_room_for(self, data: object) -> bool:
        fits = (size := fingerprint.byte_count(data)) <= self._room
        self._room -= size * fits
        return fits


class _Group:
    """Parts of tensors of one device and type. A GPU's are copied to main memory, and nothing waits for that."""

    def __init__(self, device: torch.device) -> None:
        self.tensors: list[torch.Tensor] = []
        self.parts: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []
        self._is_remote = transfers.has_its_own_memory(device)
        self._transfer: transfers.Transfer | None = None

    def add(self, tensor: torch.Tensor, part: torch.Tensor) -> None:
        self.tensors.append(tensor)
        self.parts.append(part)
        if not self._is_remote:
            self._copies.append(torch.empty_like(part))

    def copy(self) -> None:
        if not self._is_remote:
            torch._foreach_copy_(self._copies, self.parts)
            return
        self._transfer, self._copies = None, []
        with _log.ignoring(RuntimeError, "copying from a device, whose failure the user's next line meets too"):
            self._transfer = transfers.Transfer(self.parts)

    def copies(self) -> list[torch.Tensor]:
        if self._transfer:
            pieces = self._transfer.values().split([part.numel() for part in self.parts])
            self._copies = [piece.view(part.shape) for piece, part in zip(pieces, self.parts, strict=True)]
            self._transfer = None
        return self._copies

    def changed(self) -> list[int]:
        """The places of the parts that differ from their copies."""
        copies = [copy.reshape(-1) for copy in self.copies()]
        if self._is_remote:
            now = transfers.Transfer(self.parts).values()
        else:
            now = torch.cat([part.reshape(-1) for part in self.parts])
        if len(copies) == len(self.parts) and _are_the_same(now, torch.cat(copies)):
            return []
        pairs = zip(now.split([part.numel() for part in self.parts]), copies, strict=True)
        return [place for place, (part, copy) in enumerate(pairs) if not _are_the_same(part, copy)]


class _Tensors:
    """Copies of parts of many tensors, renewed with one call for each device and type."""

    def __init__(self) -> None:
        self._groups: dict[object, _Group] = {}

    def add(self, tensor: torch.Tensor, part: torch.Tensor) -> None:
        if (key := (part.device, part.dtype)) not in self._groups:
            self._groups[key] = _Group(part.device)
        self._groups[key].add(tensor, part)

    def copy(self) -> None:
        for group in self._groups.values():
            group.copy()

    def exchange(self) -> None:
        """Only what differs is written, since the rest may lie in memory that is read-only."""
        for group in self._groups.values():
            for part, copy in zip(group.parts, group.copies(), strict=True):
                if not _are_the_same(now := part.to(copy.device, copy=True), copy):
                    part.copy_(copy)
                    copy.copy_(now)

    def changed(self) -> list[torch.Tensor]:
        found = []
        for group in self._groups.values():
            places = set(group.changed())
            for place, (tensor, part) in enumerate(zip(group.tensors, group.parts, strict=True)):
                if place in places or (part.numel() and tensor.data_ptr() != part.data_ptr()):
                    found.append(tensor)
        return found


def may_change(value: object, kind: Kind) -> bool:
    if kind is Kind.CODE:
        return any(name.isidentifier() and not name.startswith("__") for name in members.parts(value, kind))
    return kind not in _NEVER_CHANGES and not is_a(value, tuple | frozenset)


def _has_slots(value: object) -> bool:
    return bool(kinds.slots_of(type(value)))  # type: ignore[arg-type]


def _are_the_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """By their bits, so that NaN equals itself."""
    return torch.equal(first.reshape(-1).view(torch.uint8), second.reshape(-1).view(torch.uint8))


def _was_added_to(grad: torch.Tensor | None, old: tuple[weakref.ref[torch.Tensor], int] | None) -> bool:
    return bool(grad is not None and old and old[0]() is grad and grad._version != old[1] and grad.any())
