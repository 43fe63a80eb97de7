"""The tracer's hooks for comprehensions: loops whose results so far are part of the state."""

from __future__ import annotations

import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from .._source.sites import Site
from .frames import Role
from .loop_hooks import LoopHooks


class ComprehensionHooks(LoopHooks):
    def iterate(self, site: Site, source: Iterable[Any]) -> Iterator[Any]:
        frame = self.frame
        if self.step is not None and not self.replay and not self.roles.needs_a_look(site, frame, self.step):
            return iter(source)
        loop = self.open(site, source)
        if not (site.parent and site.parent.comprehension is site.comprehension):
            self._finished[site] = loop
        return self._items(site)

    def _items(self, site: Site) -> Iterator[Any]:
        while self.more(site):
            yield self.take()
        self.close(site)

    def keep(self, site: Site, value: Any) -> Any:
        loop = self._finished.get(site)
        if loop and loop.role is not Role.INNER and (loop.role is not Role.SIDE or self.journal.work != loop.work):
            loop.kept.append(value)
        elif loop:
            loop.has_lost_items = True
        return value

    def collected(self, site: Site, made: Any) -> Any:
        """The comprehension's value, with the items from before a resume in front."""
        loop = self._finished.get(site)
        if type(made) is types.GeneratorType:
            return self._chained(site, made) if loop else made
        self._finished.pop(site, None)
        if not loop or not loop.restored:
            return made
        if isinstance(made, dict):
            return dict(zip(loop.restored[::2], loop.restored[1::2], strict=True)) | made
        return type(made)([*loop.restored, *made])

    def _chained(self, site: Site, rest: Iterator[Any]) -> Iterator[Any]:
        loop = self._finished[site]
        first = list(itertools.islice(rest, 1))  # a resume ends, and restores the earlier items, in this draw
        yield from itertools.chain(loop.restored, first, rest)
        self._finished.pop(site, None)
