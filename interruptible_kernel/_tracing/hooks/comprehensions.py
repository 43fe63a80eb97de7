"""The tracer's hooks for comprehensions: loops whose results so far are part of the state."""

from __future__ import annotations

import ast
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

from ..._source.sites import Site, names_bound
from ..frames import COMPREHENSIONS_ARE_INLINED, UNBOUND, Frame, Loop, Role
from ..trace import Trace
from .loops import LoopHooks


class ComprehensionHooks:
    """Runs a comprehension's `for` as a loop, and keeps the items that it has made."""

    def __init__(self, trace: Trace, loops: LoopHooks) -> None:
        self._trace, self._loops = trace, loops
        self._finished: dict[Site, Loop] = {}

    def release(self) -> None:
        self._finished = {}

    def iterate(self, site: Site, source: Iterable[object]) -> Iterator[object]:
        trace = self._trace
        frame = trace.frame
        if trace.step is not None and not trace.replay and not trace.roles.needs_a_look(site, frame, trace.step):
            return iter(source)
        loop = self._loops.open(site, source)
        if not (site.parent and site.parent.comprehension is site.comprehension):
            self._finished[site] = loop
            if COMPREHENSIONS_ARE_INLINED and frame.caller and loop.role is not Role.INNER:
                loop.hidden = _about_to_be_hidden(site, frame)
        return self._items(site)

    def _items(self, site: Site) -> Iterator[object]:
        while self._loops.more(site):
            yield self._loops.take()
        self._loops.close(site)

    def keep(self, site: Site, value: object) -> Any:
        loop = self._finished.get(site)
        if (
            loop
            and loop.role is not Role.INNER
            and (loop.role is not Role.SIDE or self._trace.journal.work != loop.work)
        ):
            loop.kept.append(value)
        elif loop:
            loop.has_lost_items = True
        return value

    def collected(self, site: Site, made: Any) -> object:
        """The comprehension's value, with the items from before a resume in front."""
        loop = self._finished.get(site)
        if type(made) is types.GeneratorType:
            return self._chained(site, made) if loop else made
        self._finished.pop(site, None)
        if loop and loop.assigned:
            self._trace.frame.assign(loop.assigned)
        if not loop or not loop.restored:
            return made
        if isinstance(made, dict):
            return dict(zip(loop.restored[::2], loop.restored[1::2], strict=True)) | made
        return type(made)([*loop.restored, *made])

    def _chained(self, site: Site, rest: Iterator[object]) -> Iterator[object]:
        loop, frame = self._finished[site], self._trace.frame
        first = list(itertools.islice(rest, 1))  # a resume ends, and restores the earlier items, in this draw
        try:  # noqa: SIM105, since `contextlib.suppress` would replace an exception group with a copy
            yield from itertools.chain(loop.restored, first, rest)
        except GeneratorExit:  # `any` and `all` leave it early
            pass
        if frame is self._trace.frame:
            self._loops.close(site)
        self._finished.pop(site, None)


def _about_to_be_hidden(site: Site, frame: Frame) -> dict[str, object]:
    node = site.comprehension
    if node is None or isinstance(node, ast.GeneratorExp):  # which has a frame of its own
        return {}
    variables = frame.variables()
    return {name: variables.get(name, UNBOUND) for name in names_bound(one.target for one in node.generators)}
