"""Walks the user's code back to where a checkpoint was taken.

The cell runs from its top, under the shield. Each statement asks here whether to run: only those in the
journal do, seeing the values and random state that they first saw. Each open loop's iterator is brought to
its place. At the innermost loop everything is restored, the random state last, and training goes on.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from .. import _text
from .._errors import ResumeRefused
from .._replay.file_guard import FileGuard
from .._source.sites import Scope, Site
from .._state import kinds
from .._state.marks import Marks, same
from .._state.report import Report
from .._text import clip
from .._tracing import written_files
from .baseline import Baseline
from .checkpoint import Moment
from .frames import Call, Entry, Frame, Loop, Role, value_at
from .loop_hooks import Unwind
from .revival import SAME_DATA, Revival
from .script import Line, Script
from .shield import Shield
from .tracer import Tracer


class Refusal(Unwind):
    def __init__(self, error: ResumeRefused) -> None:
        self.error = error


class _Jump(Unwind):
    """Enters an `except` block whose statements are in the journal."""

    def __init__(self, handler: Site) -> None:
        self.handler = handler


class Replay:
    def __init__(
        self, moment: Moment, tracer: Tracer, marks: Marks, baseline: Baseline, ranks: int, report: Report
    ) -> None:
        self.report = report
        self.fixtures: list[str] = []  # the origins of the set-up's small data that had to be put back
        self.revival = Revival(moment, tracer, marks, self.report, ranks)
        self.on_arrival: Callable[[Frame, Loop], None] = lambda frame, loop: None
        self.has_been_left = False  # the innermost loop, by a `break`
        self.before_restoring: Callable[[], None] = lambda: None
        self.check: Callable[[], None] = lambda: None  # raises if the user has asked to stop
        self._records = moment.record["frames"]
        self._tracer, self._journal, self._marks, self._baseline = tracer, tracer.journal, marks, baseline
        self._shield, self._files = Shield(), FileGuard(moment.record.get("began", 0.0), moment.record["step"])
        self._forgiven = ""  # the first error of a statement that builds something
        self._tainted: set[tuple[Frame, str]] = set()  # variables that an edit has reached
        self._inside: Loop | None = None
        self._has_item = False
        self._is_earlier_call = self._has_skipped_structure = False

    def prepare(self, history: Sequence[str]) -> None:
        """All that can be checked before any of the cell runs."""
        record, cell = self.revival.moment.record, self._tracer.frame
        if record["obstacles"]:
            raise ResumeRefused(f"This run cannot be re-entered: {record['obstacles'][0]}.")
        cell.script = self._script(0, cell.scope)
        self.revival.check_set_up()
        self.revival.find_edits(cell, self._baseline, history, _lengths(self._records))
        self._tainted = {(cell, name) for name in cell.edits}
        self._journal.serials = itertools.count(record["serial"])
        self.fixtures = self.revival.restore_fixtures(cell)
        self._shield.raise_(self._marks.namespace)
        self.revival.prepare_workers()
        self._tracer.temporary.earlier = self.revival.temporary_folders()

    def close(self, *, is_giving_up: bool = False) -> None:
        self._shield.lower(is_giving_up=is_giving_up)
        self._files.close()
        self._tracer.temporary.refill()

    def at(self, frame: Frame, site: Site) -> bool:
        if self._tracer.unwinding:
            return False
        self._files.repair()
        runs = self._runs(frame, site)
        if runs and site.has_call:
            self._files.protect(written_files.texts_passed(site, frame.visible()))
        return runs

    def explain(self, error: Exception) -> str:
        """Why the way back failed; nothing if the error is the user's own, and deserves its traceback."""
        cell = self._tracer.frame.stack()[0]
        is_edited = bool(self.report.edits or (cell.script and cell.script.alignment.notes))
        is_unmade = isinstance(error, NameError) and error.name not in self._baseline.bound
        if (is_edited or is_unmade) and not self._forgiven:
            return ""
        line = f"Line {cell.site.line} (`{clip(cell.site.text, 50)}`)" if cell.site else "The checkpoint"
        return self._forgiven or f"{line} raised an error on the way back: {clip(_text.cause(error), 300)}."

    def _runs(self, frame: Frame, site: Site) -> bool:
        if frame.free and (isinstance(frame.free, Scope) or frame.free.holds(site)):
            return not site.is_output
        script, frame.free = frame.script, None
        assert script
        if script.current and script.current is script.path:
            self.lose_the_way(frame)
        self.check()
        self._end_entry(frame)
        if line := script.take(site, frame.loops):
            return self._run_again(frame, line)
        ahead = script.next_in(frame.loops)
        if ahead and site.holds(ahead.site):
            return True
        return site in script.alignment.added and script.is_in_last_passes(frame.loops) and self._run_new(frame, site)

    def decided(self, frame: Frame, site: Site) -> bool:
        script = frame.script
        if frame.free or not script:
            return False
        return not (script.current and (script.current is script.path or script.is_open(site, frame.loops)))

    def attempted(self, frame: Frame, site: Site) -> None:
        ahead = frame.script.next_in(frame.loops) if frame.script and not frame.free else None
        if ahead and site.arm_towards(ahead.site) == "handlers":
            raise _Jump(next(handler for handler in ahead.site.ancestors() if handler.parent is site))

    def forgives(self, frame: Frame) -> bool:
        """A statement from after training began may fail. Its results are in the checkpoint, or missed on arrival."""
        scripted = next(open_frame for open_frame in reversed(frame.stack()) if open_frame.script)
        line = scripted.script.current if scripted.script else None
        if frame is not scripted or not scripted.script or not line or line is scripted.script.path:
            return False
        if line.record["early"] or line.site.is_structural or line.site in scripted.script.alignment.changed:
            return False
        if line.record["built"] and isinstance(error := sys.exception(), Exception) and not self._forgiven:
            self._forgiven = (
                f"`{clip(line.site.text, 50)}` raised an error on the way back: {clip(_text.cause(error), 300)}."
            )
        return True

    def has_result(self, caller: Frame, scope: Scope) -> bool:
        script = caller.script
        if caller.free or not script or not script.calls or script.calls[0][0] != scope.name or not caller.entry:
            return False
        name, worked, saved = script.calls.pop(0)
        self._is_earlier_call = not worked
        if worked:
            caller.entry.calls.append(Call(name, worked, self.revival.value(saved, f"{name}()")))
        return bool(worked)

    def enter(self, frame: Frame) -> None:
        caller, depth = frame.caller, len(frame.stack()) - 1
        assert caller
        script, is_earlier, self._is_earlier_call = caller.script, self._is_earlier_call, False
        is_on_path = script and script.path and script.current is script.path and not caller.free and not is_earlier
        is_next = depth < len(self._records) and self._records[depth]["name"] == frame.scope.name
        if not (script and is_on_path and is_next and len(caller.loops) == len(script.open_loops)):
            frame.free = frame.scope
            return
        record = self._records[depth]
        frame.script, frame.work = self._script(depth, frame.scope), record["work"]
        self._journal.enter(frame, record["serial"])
        if (caller.entry and caller.entry.editable) or record["signature"] != frame.scope.signature:
            self._tainted |= {(frame, name) for name in frame.variables().keys() - frame.arguments.keys()}
            self._note_edits(frame, record["arguments"], frame.arguments)
        if record["signature"] != frame.scope.signature:
            self.report.edits.append(f"the parameters of `{frame.scope.name}` are now `{clip(frame.scope.signature)}`")

    def open(self, frame: Frame, loop: Loop, source: Any) -> None:
        script, site = frame.script, loop.site
        is_open = bool(script and not frame.free and script.is_open(site, frame.loops))
        if script and is_open and (not site.comprehension or script.current is script.path):
            saved = script.open_loops[site]
            self._tracer.roles.classify(loop, frame, source, self._tracer.step)
            loop.role = Role(saved["role"])
            self._tracer.start(frame, loop, source)
            loop.work, loop.pass_work, loop.first_call = saved["work"], saved["pass_work"], saved["first_call"]
        elif script and not frame.free and not site.comprehension:
            self._journal.drop(frame, [frame.entry] if frame.entry else [])
            loop.role, loop.first_entry, frame.entry = Role.OUTER, len(frame.entries), None
        else:
            self._tracer.roles.classify(loop, frame, source, None)
            if loop.role is Role.STEP and not loop.is_guess and self._is_on_path(frame):
                self.refuse(f"The loop on line {site.line} would train again before the run is back where it stopped.")
            loop.role, loop.iterator = Role.INNER, None if site.kind == "While" else iter(source)

    def more(self, frame: Frame, loop: Loop) -> bool | None:
        """Whether to make another pass; None once the run has arrived, and the loop goes on for real."""
        script = frame.script
        assert script
        frame.free = None
        if not loop.site.comprehension:
            self._end_entry(frame)
            script.abandon_pass(loop)
        saved = script.open_loops.get(loop.site) if loop.header or loop.site.comprehension else None
        ahead = script.next_in(frame.loops[:-1])
        pass_id = ahead.passes.get(loop.site) if ahead else None
        self._inside, self._has_item = loop, False
        if pass_id is not None and not (saved and saved["inside"] and pass_id == saved["pass"]):
            loop.pass_id = pass_id
            return True
        if saved is None:
            return False
        if loop.is_inside:
            self.lose_the_way(frame)
        if not saved["inside"]:
            self.arrive(frame, loop, saved)
            return False if self.has_been_left else None
        self._catch_up(loop, saved)
        self._has_item = loop.is_inside = True
        if loop.site.kind == "While" and script.take(loop.site, frame.loops) is script.path and script.path:
            self._inside, frame.site = None, loop.site
            self._run_again(frame, script.path)
        return True

    def has_item(self, frame: Frame) -> bool:
        return frame.loops[-1].role is Role.INNER or self._has_item

    def is_inside(self, frame: Frame) -> bool:
        return frame.loops[-1] is self._inside if frame.loops else False

    def lose_the_way(self, frame: Frame) -> NoReturn:
        where = "The cell" if frame.caller is None else f"`{frame.scope.name}`"
        self.refuse(f"{where} no longer leads to the loop in which the run stopped.")

    def refuse(self, message: str) -> NoReturn:
        self._tracer.unwinding = True
        raise Refusal(ResumeRefused(message))

    def _script(self, depth: int, scope: Scope) -> Script:
        try:
            script = Script(self._records[depth], scope, is_innermost=depth == len(self._records) - 1)
        except ResumeRefused as error:
            self.refuse(str(error))
        self.report.edits += script.alignment.notes
        return script

    def _is_on_path(self, frame: Frame) -> bool:
        scripted = next(open_frame for open_frame in reversed(frame.stack()) if open_frame.script)
        return bool(scripted.script and scripted.script.current is scripted.script.path)

    def _run_again(self, frame: Frame, line: Line) -> bool:
        script, site, record = frame.script, line.site, line.record
        assert script
        self._journal.work, self._journal.steps = record["work"], record["steps"]
        is_source = script.is_open(site, frame.loops) or (line is script.path and site.last > site.index)
        if not record["rerun"] or (not is_source and line is not script.path and self._is_done_already(frame, line)):
            if record["rerun"]:
                self._carry_over(frame, line)
                return False
            passes = tuple(record["passes"])
            frame.entries.append(
                Entry(record["serial"], site, passes, record["work"], record["steps"], record["early"], rerun=False)
            )
            return site.is_compound
        self._set_pending(frame, str(record["serial"]))
        self._guarded(lambda: self.revival.show_as_seen(frame, record["seen"], site.reads, is_source=is_source))
        self._tracer.chance.restore(self.revival.moment.states(record["random"]))
        entry = self._journal.begin(frame, site, record["serial"])
        entry.is_early, entry.whole = record["early"], record["whole"]
        if entry.whole:
            frame.free = site
            self._journal.look(frame, entry, site.all_reads)
        inner = frame.scope.sites[site.index : site.last + 1] if entry.whole else [site]
        is_changed = self.revival.has_other_ranks or any(part in script.alignment.changed for part in inner)
        entry.editable = is_changed or self._reads_an_edit(frame, entry)
        return True

    def _carry_over(self, frame: Frame, line: Line) -> None:
        """A statement that need not run in this kernel stays in the journal, since a new kernel would need it."""
        record = line.record
        self._guarded(lambda: self.revival.show_as_seen(frame, record["seen"], frozenset(), is_source=False))
        entry = self._journal.begin(frame, line.site, record["serial"])
        entry.is_early, entry.whole, entry.built = record["early"], record["whole"], record["built"]
        entry.rebuilds = record.get("rebuilds", False)
        frame.entry = None

    def _run_new(self, frame: Frame, site: Site) -> bool:
        if site.is_jump or site.is_output:
            return False
        effects = self._tracer.roles.reader.of_code([site.node], frame.visible(), frame.scope.module)
        if effects.trains or effects.update:
            return False
        entry = self._journal.begin(frame, site)
        entry.editable, entry.whole, frame.free = True, site.is_compound, site
        return True

    def _is_done_already(self, frame: Frame, line: Line) -> bool:
        """In the kernel that ran it, a statement such as `opt.add_param_group(...)` has had its effect."""
        variables = frame.visible()
        read = (id(kinds.unwrapped(variables[name])) for name in line.site.all_reads if name in variables)
        inner = frame.scope.sites[line.site.index : line.site.last + 1] if line.record["whole"] else [line.site]
        undoes_one = self._has_skipped_structure and any(site.text.endswith(".remove()") for site in inner)
        is_done = (line.record.get("rebuilds", False) or any(site.is_structural for site in inner)) and (
            undoes_one or not self._baseline.survivors.isdisjoint(read)
        )
        self._has_skipped_structure |= is_done
        return is_done

    def _reads_an_edit(self, frame: Frame, entry: Entry) -> bool:
        cell, variables = frame.stack()[0], frame.visible()
        if any((frame if frame.owns(name) else cell, name) in self._tainted for name in entry.seen):
            return True
        reachable = self._marks.reachable({name: variables[name] for name in entry.seen}) if self.revival.edited else ()
        return any(id(value) in self.revival.edited for value, _, _ in reachable)

    def _end_entry(self, frame: Frame) -> None:
        entry, line = frame.entry, frame.script.current if frame.script else None
        if entry is None:
            return
        self._journal.end(frame)
        if entry.editable:
            self._tainted |= {(frame, name) for name in entry.bound.keys() - entry.results.keys()}
            self._note_edits(frame, line.record.get("results", {}) if line else None, entry.results)

    def _note_edits(self, frame: Frame, before: dict[str, Any] | None, now: dict[str, Any]) -> None:
        variables = frame.visible()
        for name, value in now.items():
            if before is None or name not in before or not same(before[name], value):
                self._tainted.add((frame, name))
            if before and name in before and not same(before[name], value):
                frame.edits[name] = before[name], value_at(name, variables)

    def _set_pending(self, frame: Frame, serial: str) -> None:
        later = self._records[len(frame.stack()) :]
        pending = {str(entry["serial"]) for record in later for entry in record["entries"] if entry["rerun"]}
        pending |= {serial, *(str(record["serial"]) for record in later)}
        self.revival.restorer.pending = pending | (frame.script.makers() if frame.script else set())

    def _catch_up(self, loop: Loop, saved: dict[str, Any]) -> None:
        loop.passes, loop.pass_id = saved["passes"], saved["pass"]
        if loop.draws is None:
            return
        loop.draws.follow(self.revival.trail(saved["draws"]))
        loop.draws.catch_up(saved["draws"]["count"] - saved["inside"])
        if saved["inside"]:
            try:
                self._tracer.put(loop.draws.draw())
            except StopIteration:
                self.refuse(
                    f"`{clip(loop.site.text)}` now ends before pass {saved['passes']}, in which the run stopped."
                )
        loop.draws.stop_following()
        if loop.draws.differs:
            self.report.reasons.append(f"`{clip(loop.site.text)}` gives other data than it did. {SAME_DATA}")

    def arrive(self, frame: Frame, loop: Loop, saved: dict[str, Any]) -> None:
        frames, record = frame.stack(), self.revival.moment.record
        self.revival.restorer.pending = set()
        self._guarded(lambda: self.revival.check_fit(frames))
        self._catch_up(loop, saved)
        self.revival.catch_up_iterators()
        for path in self._files.still_open():
            self.refuse(
                f"The cell opens {_text.path(path)} afresh, through a library that cannot go on with the file as the "
                f"run left it. {written_files.ADVICE}."
            )
        self.before_restoring()
        self._guarded(lambda: self.revival.restore_all(frames))
        self.revival.verify(frames)
        if self._forgiven and self.report.reasons:
            self.report.notes.append(self._forgiven)
        self._journal.work, self._journal.steps = record["work"], record["step"]
        self._baseline.note_restored(record["frames"][0]["variables"])
        self.on_arrival(frame, loop)
        self._tracer.replay = None
        for open_frame in frames:
            open_frame.script = None
            self._tracer.set_pace(open_frame)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            with torch.inference_mode(False):  # what is made in that mode could never be trained
                action()
        except ResumeRefused as error:
            self.refuse(str(error))


def _lengths(frames: list[dict[str, Any]]) -> frozenset[str]:
    """The names that may decide how long the loops go on: those in their headers, and in the calls that lead there."""
    texts = []
    for frame in frames:
        outline = frame["outline"]
        texts += [outline[loop["site"]][1] for loop in frame["loops"]]
        texts += [row[1] for row, after in itertools.pairwise(outline) if after[0] == "Break"]
        texts += [outline[frame["entries"][-1]["site"]][1]] if frame is not frames[-1] else []
    return frozenset(
        word for text in texts for word in "".join(c if c.isalnum() or c == "_" else " " for c in text).split()
    )
