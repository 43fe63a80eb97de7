"""The hooks round each statement, which feed the journal. Inside a step, `at` returns from its first lines."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from ..._source.sites import Site
from ..frames import Frame
from ..protocols import Unwind
from ..trace import Trace
from .loops import LoopHooks


class StatementHooks:
    """Records each statement outside a step; during a resume, lets the replay decide whether it runs."""

    def __init__(self, trace: Trace, loops: LoopHooks) -> None:
        self.before_statement: Callable[[], None] | None = None
        self._trace, self._loops = trace, loops

    def at(self, site: Site) -> bool:
        trace = self._trace
        frame = trace.frame
        frame.site = site
        if frame.quick and frame.entry is None and not site.notable and not site.is_watched:
            return True
        if frame.python is None:
            frame.python = sys._getframe(1)
        while frame.loops and frame.loops[-1].site.comprehension:  # left by an exception, or by any()
            self._loops.close_innermost(frame)
        if self.before_statement:
            self.before_statement()
        if trace.replay:
            runs = trace.replay.at(frame, site)
            if trace.replay:
                return runs
        trace.journal.end(frame)
        if trace.watcher and not trace.unwinding:
            trace.watcher.before(frame, site)
        if trace.unbinding and not frame.quick:
            trace.unbinding.before(frame, site)
        if site.kind == "Break":
            self._loops.breaking(frame, site)
        elif not trace.unwinding and (not frame.quick or (site.notable and self._records_builders(frame))):
            trace.journal.begin(frame, site)
        return True

    def decided(self, site: Site) -> bool:
        trace = self._trace
        return trace.replay is not None and trace.replay.decided(trace.frame, site)

    def branch(self, site: Site) -> bool:
        trace = self._trace
        assert trace.replay
        return trace.replay.branch(trace.frame, site)

    def attempted(self, site: Site) -> None:
        trace = self._trace
        if trace.replay:
            trace.replay.attempted(trace.frame, site)

    def catches(self, site: Site, caught: object) -> object:
        if isinstance(error := sys.exception(), Unwind):
            return type(error) if getattr(error, "handler", None) is site else ()
        return caught

    def forgiven(self) -> object:
        trace = self._trace
        return Exception if trace.replay and trace.replay.forgives(trace.frame) else ()

    def result(self, value: object) -> Any:
        self._trace.frame.value = value
        return value

    def _records_builders(self, frame: Frame) -> bool:
        trace = self._trace
        return frame is trace.step_frame and frame.loops[-1] is trace.step
