"""Keeps what has been added to lists and dicts since a checkpoint, such as a sweep's results, through loading it."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Mapping

from .._checkpoint.reading import SavedState
from .._state.graph.decoder import Decoder
from .._state.objects import kinds, members
from .._state.objects.kinds import SCALARS, Kind

_DEPTH = 4
_SHORTENS = re.compile(r"(\w+)(?:\.(?:pop\w*|remove|discard|clear|difference_update)\(| -= )|del (\w+)\[")
_GROWING = (list, set, collections.deque)


class Growth:
    """Is made before the loading. The objects in a container, such as models, are loaded all the same."""

    def __init__(self, saved_state: SavedState, namespace: Mapping[str, object], names: Iterable[str]) -> None:
        self.paths: list[str] = []
        self.tables: set[str] = set()  # variables that cannot be filled again, and so must not be loaded
        self._lists: list[tuple[object, list[object]]] = []
        self._dicts: list[tuple[object, dict[object, object]]] = []
        decoder, saved = Decoder(saved_state.graph), saved_state.record.frames[0].variables
        code = "\n".join(text for frame in saved_state.record.frames for _, text in frame.outline)
        shortened = {name for found in _SHORTENS.findall(code) for name in found}
        for name in sorted({*names} & saved.keys() & namespace.keys() - shortened):
            live = namespace[name]
            if kinds.kind_of(live) in (Kind.TABLE, Kind.ARRAY):
                before = decoder.decode(saved[name])
                if before is not None and getattr(live, "size", 0) > getattr(before, "size", 0):
                    self.tables.add(name)
                    self.paths.append(name)
            elif _can_hold(live):
                self._look(name, live, decoder.decode(saved[name]), _DEPTH)

    def put_back(self) -> None:
        for container, items in self._lists:
            members.refill(container, items, None)
        for container, added in self._dicts:
            for key, item in added.items():
                members.set_part(container, key, item)

    def _look(self, path: str, live: object, saved: object, depth: int) -> None:
        """`saved` is decoded, so an object is a dict of its attributes."""
        if not depth or not _can_hold(live):
            return
        kind = kinds.kind_of(live)
        parts = members.parts(live, kind)
        if isinstance(saved, dict):
            added = {key: part for key, part in parts.items() if _is_plain(key) and key not in saved}
            if added and kind is Kind.MAPPING:
                self._dicts.append((live, added))
                self.paths.append(path)
            for key in filter(_is_plain, parts):
                inner = f"{path}[{key!r}]" if kind is Kind.MAPPING else f"{path}.{key}"
                self._look(inner, parts[key], saved.get(key), depth - 1)
        elif isinstance(saved, _GROWING) and isinstance(live, _GROWING) and len(live) > len(saved):
            self._lists.append((live, list(live)))
            self.paths.append(path)


def _can_hold(value: object) -> bool:
    is_machinery = kinds.is_optimizer_or_scheduler(value) or kinds.is_loader(value) or kinds.is_dataset(value)
    return kinds.kind_of(value) in (Kind.SEQUENCE, Kind.MAPPING, Kind.INSTANCE) and not is_machinery


def _is_plain(key: object) -> bool:
    return type(key) in SCALARS or (type(key) is tuple and all(map(_is_plain, key)))
