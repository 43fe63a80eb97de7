"""The hooks of a loop that runs as it was written: one that only computes, and so has nothing to tell the trace.

Inside a step, such a loop has no hook at all. Between steps it may go on for long, and a pause must not wait for it. So
its items come in chunks that C code hands out, and between two chunks the loop has its safe point. Slow passes are
chunks of one, drawn as any other loop's are.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator

from ..._data.untracked_draws import UntrackedDraws
from ..._source.plain import Calls
from ..._source.sites import Site
from ..frames import Loop, Role
from ..trace import Trace
from .calls import CallHooks
from .loops import LoopHooks
from .plain_calls import PlainCalls

_SLOW_PASS = 0.001  # seconds; a hook's time is nothing beside that
_CHUNK_LASTS = 0.01
_LARGEST_CHUNK = 256  # items, since the passes may turn slow at any moment
_now = time.perf_counter


class PlainHooks:
    """Chooses between a loop's two copies, and feeds the plain one."""

    def __init__(self, trace: Trace, loops: LoopHooks, calls: CallHooks) -> None:
        self.tick: object = None  # what a `while` loop assigns its items to
        self._trace, self._loops = trace, loops
        self._calls = PlainCalls(trace.roles.reader, calls.is_left_alone)
        self._hooked: set[Site] = set()
        self._plain_during: dict[Site, int] = {}  # the number of a training loop
        calls.only_computes = self._calls.is_a_plain_function
        trace.roles.on_forget += [self._calls.forget, self._plain_during.clear]

    def release(self) -> None:
        del self._calls

    def suits_loop(self, site: Site, calls: Calls) -> bool:
        """For the loop that has just opened."""
        frame = self._trace.frame
        loop = frame.loops[-1]
        is_side = loop.role is Role.SIDE and not (loop.over_loader or self._trace.replay)
        if not ((loop.role is Role.INNER or is_side) and self._suits(site, calls)):
            return False
        frame.site = frame.scope.sites[site.index + 1]
        return True

    def suits_comprehension(self, site: Site, calls: Calls) -> bool:
        trace = self._trace
        return (trace.step is not None or not trace.roles.may_be_taken_for_a_step(site)) and self._suits(site, calls)

    def items(self, site: Site) -> Iterable[object]:
        loop = self._trace.frame.loops[-1]
        if loop.role is not Role.INNER:
            return itertools.chain.from_iterable(self._chunks(site, loop))
        return itertools.repeat(None) if loop.iterator is None else loop.iterator

    def _suits(self, site: Site, calls: Calls) -> bool:
        trace = self._trace
        frame = trace.frame
        if trace.step and self._plain_during.get(site) == trace.step.ordinal:
            return True
        if site in self._hooked or trace.unwinding:
            return False
        if trace.replay:
            return trace.replay.runs_unwatched(frame, site) and self._calls.only_compute(calls, frame)
        if self._calls.need_no_hook(calls, frame) and not trace.roles.may_train(site, frame):
            if trace.is_in_a_step and trace.step:  # where no call is followed, so asking once is enough
                self._plain_during[site] = trace.step.ordinal
            return True
        self._hooked.add(site)
        return False

    def _chunks(self, site: Site, loop: Loop) -> Iterator[Iterable[object]]:
        trace, frame = self._trace, self._trace.frame
        inside = frame.site
        while self._loops.more(site):
            frame.site, size, began = inside, 1, _now()
            yield (self._loops.take(),)
            if _now() - began > _SLOW_PASS or trace.control.attention:
                continue
            draws = loop.untracked = UntrackedDraws(loop.draws, trace.rng)
            while draws.is_allowed and (pace := (_now() - began) / size) < _SLOW_PASS and not trace.control.attention:
                size, began = size * 2 if size < _LARGEST_CHUNK and size * pace < _CHUNK_LASTS else size, _now()
                yield draws.chunk(size)
                loop.passes += (count := draws.count())
                if count < size:
                    self._loops.run_out(frame, loop)
                    return
            loop.has_lost_items |= not draws.can_be_repeated()
            loop.untracked = None
