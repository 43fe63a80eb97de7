"""One frame's recorded statements, matched to the code as it is now: the way back to the saved position."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from .._checkpoint.schema import EntryRecord, FrameRecord
from .._errors import ResumeRefused
from .._source.edits import align, first_to_run
from .._source.sites import Scope, Site
from .._state.graph.nodes import Saved
from .._text import clip
from .._tracing.frames import Loop


@dataclass
class PlannedStatement:
    """A recorded execution, at its place in today's code."""

    site: Site
    passes: dict[Site, int]
    record: EntryRecord


class ReplayPlan:
    """Hands out the statements in their order, as the cell reaches them."""

    def __init__(self, record: FrameRecord, scope: Scope, *, is_innermost: bool, statement: int | None) -> None:
        """`statement` is the recorded site before which the run goes on, if that is not the top of a loop."""
        self.record, self._scope = record, scope
        self.alignment = align(record.outline, scope)
        self.current: PlannedStatement | None = None
        self.calls: list[tuple[str, bool, Saved]] = []  # those of the current line that had finished
        self.open_loops = {self._needed(saved.site): saved for saved in record.loops}
        self._lines = [line for entry in record.entries if (line := self._line(entry))]
        self._cursor = 0
        self.path: PlannedStatement | None = None  # the statement that holds the next frame, or an open comprehension
        self.is_last = statement is not None  # the run goes on at `path`; or without one, where its block ends
        if statement is not None:
            self._end_at(first_to_run(self.alignment, scope, statement))
        elif not is_innermost or any(site.comprehension for site in self.open_loops):
            self._needed(record.entries[-1].site)
            self.path = self._lines[-1]
        innermost = self.path.site if self.path else next(reversed(self.open_loops), None)
        around = [site for site in self.open_loops if not site.comprehension and site is not innermost]
        if innermost and around != _loops_round(innermost):
            raise ResumeRefused(f"The loops round `{clip(innermost.text)}` are not the ones that the run stopped in.")

    @property
    def ahead(self) -> PlannedStatement | None:
        return self._lines[self._cursor] if self._cursor < len(self._lines) else None

    def makers(self) -> set[str]:
        return {str(line.record.serial) for line in self._lines[self._cursor :] if line.record.rerun}

    def next_in(self, loops: list[Loop]) -> PlannedStatement | None:
        """The next line, if it belongs to the passes that are under way."""
        line = self.ahead
        planned = (loop for loop in loops if not loop.site.comprehension)
        return line if line and all(line.passes.get(loop.site) == loop.pass_id for loop in planned) else None

    def take(self, site: Site, loops: list[Loop]) -> PlannedStatement | None:
        while (line := self.next_in(loops)) and line.site.index < site.index and line is not self.path:
            self._cursor += 1  # an edit has put it out of reach
        self.current = line if line and line.site is site else None
        if self.current:
            self._cursor += 1
        self.calls = list(self.current.record.calls) if self.current else []
        return self.current

    def abandon_pass(self, loop: Loop) -> None:
        while (line := self.ahead) and line.passes.get(loop.site) == loop.pass_id:
            self._cursor += 1

    def arm_ahead(self, site: Site) -> str:
        return site.arm_towards(self.ahead.site) if self.ahead else ""

    def is_open(self, site: Site, loops: list[Loop]) -> bool:
        """Whether this execution of the loop is the one that the run stopped in."""
        return site in self.open_loops and self.is_in_last_passes(loops)

    def is_in_last_passes(self, loops: list[Loop]) -> bool:
        return all(
            loop.site in self.open_loops and self.open_loops[loop.site].pass_id == loop.pass_id for loop in loops
        )

    def has_a_new_length(self, loop: Loop, edited: Collection[str]) -> bool:
        """For a loop that Finish has cut. It has passes left at its old length too, so only a change is a request."""
        saved = self.open_loops.get(loop.site)
        if not (saved and saved.cut):
            return False
        if loop.total is not None and saved.total is not None:
            return loop.total != saved.total and loop.total > loop.passes - loop.is_inside
        inner = self._scope.sites[loop.site.index : loop.site.last + 1]
        tests = [loop.site, *(site.parent for site in inner if site.kind == "Break" and site.parent)]
        words = {word for name in edited for word in re.findall(r"\w+", name)[-1:]}  # `epochs` of `cfg['epochs']`
        return any(site in self.alignment.changed or words & {*re.findall(r"\w+", site.text)} for site in tests)

    def _end_at(self, site: Site | None) -> None:
        if site and all(loop in _loops_round(site) for loop in self.open_loops):
            passes = {loop: saved.pass_id for loop, saved in self.open_loops.items()}
            self.path = PlannedStatement(site, passes, EntryRecord(0, site.index, [], 0, 0, early=False, rerun=False))
            self._lines.append(self.path)

    def _needed(self, index: int) -> Site:
        site = self.alignment.sites.get(index)
        if site is None:
            where = "the cell" if self.record.name == "<cell>" else f"`{self.record.name}`"
            raise ResumeRefused(
                f"The run stopped in `{clip(self.record.outline[index][1])}`, which is gone from {where}."
            )
        return site

    def _line(self, entry: EntryRecord) -> PlannedStatement | None:
        site = self.alignment.sites.get(entry.site)
        if site is None:
            return None
        loops = _loops_round(site)
        if site.kind == "While" and len(entry.passes) == len(loops) + 1:
            loops.append(site)  # its test
        if len(loops) != len(entry.passes):
            self.alignment.added.add(site)  # moved into or out of a loop
            return None
        return PlannedStatement(site, dict(zip(loops, entry.passes, strict=True)), entry)


def _loops_round(site: Site) -> list[Site]:
    outer = [loop for loop in site.ancestors() if loop.is_loop and loop.arm_towards(site) == "body"]
    return outer[::-1]
