"""Walks the user's code back to where a checkpoint was taken.

Python cannot jump into the middle of a loop, and a loader or a `with` block cannot come out of a file. So the cell runs
from its top, under the side-effect guard, and each statement asks here whether to run. Only those in the journal do,
seeing the values and random state that they first saw. Each open loop's iterator is brought to its place. At the
innermost loop everything is restored, the random state last, and training goes on.

A statement that runs again repeats any effect outside Python and its files, such as a request to a server.
"""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch

from .. import _text
from .._checkpoint.reading import SavedState
from .._checkpoint.schema import LoopRecord, Record
from .._data.iterables import as_it_stands
from .._errors import ResumeRefused
from .._source.sites import Scope, Site
from .._state.graph.report import ResumeReport
from .._state.objects import kinds
from .._state.settings import same
from .._text import clip
from .._tracing import written_files
from .._tracing.baseline import Baseline
from .._tracing.endings import finishing, ranges
from .._tracing.frames import UNBOUND, Call, Entry, Frame, KeptResult, Loop, Role
from .._tracing.libraries import lengths
from .._tracing.protocols import SavedFit, Unwind
from .._tracing.trace import Trace
from .edit_tracker import EditTracker
from .file_guard import FileGuard
from .replay_plan import PlannedStatement, ReplayPlan
from .replay_state import SAME_DATA, ReplayState
from .setup_check import SetUpCheck
from .side_effect_guard import SideEffectGuard


class Refusal(Unwind):
    """Leaves the user's code with the reason why the resume cannot go on."""

    def __init__(self, error: ResumeRefused) -> None:
        self.error = error


class _Jump(Unwind):
    """Enters an `except` block whose statements are in the journal."""

    def __init__(self, handler: Site) -> None:
        self.handler = handler


class ReplayObserver(Protocol):
    """Is told how the way back goes."""

    def check(self) -> None:
        """Raises if the user has asked to stop."""

    def before_restoring(self, record: Record) -> None: ...

    def arrived(self, frame: Frame, loop: Loop | None) -> None: ...


class Replay:
    """The `ReplayHooks` of one resume."""

    def __init__(
        self,
        saved_state: SavedState,
        trace: Trace,
        baseline: Baseline,
        report: ResumeReport,
        observer: ReplayObserver,
        world_size: int,
    ) -> None:
        self.report, self.record = report, saved_state.record
        self.plans: dict[Frame, ReplayPlan] = {}  # of the frames that lead to the saved position
        self.state = ReplayState(saved_state, trace, report)
        self.has_been_left = False  # the innermost loop, by a `break`
        self.redefined: frozenset[str] = frozenset()  # functions of the cell that stay as another cell has made them
        self.restore_the_end: Callable[[], None] | None = None  # only for a run that had finished
        self._set_up = SetUpCheck(saved_state, self.state.restorer, world_size)
        self._records, self._observer = saved_state.record.frames, observer
        self._trace, self._journal, self._registry, self._baseline = trace, trace.journal, trace.registry, baseline
        self._guard, self._files = SideEffectGuard(), FileGuard(self.record.began, self.record.step)
        self._forgiven = ""  # the first error of a statement that builds something
        self._edits = EditTracker(trace.registry, self._set_up.edited)
        self._kept_results = list(self.record.kept_results)  # those not yet given out
        self._inside: Loop | None = None
        self._has_item = False
        self._is_earlier_call = self._has_skipped_structure = self._has_begun_restoring = False

    def prepare(self, history: Sequence[str]) -> list[str]:
        """Check all that can be checked before the cell runs. Return the set-up's small data that was put back."""
        record, cell = self.record, self._trace.frame
        if record.obstacles:
            raise ResumeRefused(f"This run cannot be re-entered: {record.obstacles[0]}.")
        self._plan(cell, 0)
        self.state.prepare_devices(self._baseline.bound)
        self._set_up.check_set_up()
        self._set_up.find_edits(cell, self._baseline, history)
        self._edits.note_set_up(cell)
        self._journal.serials = itertools.count(record.serial)
        restored = self._set_up.restore_fixtures(cell, self._baseline)
        self._guard.install(self._registry.namespace)
        self.state.prepare_workers()
        self._trace.temporary.earlier = self.state.temporary_folders()
        return restored

    def close(self, *, is_giving_up: bool = False) -> None:
        self._guard.remove(is_giving_up=is_giving_up)
        self._files.close()
        self._trace.temporary.refill()

    def at(self, frame: Frame, site: Site) -> bool:
        if self._trace.unwinding:
            return False
        self._files.repair()
        runs = self._runs(frame, site)
        if runs and site.has_call and self._trace.replay:
            try:
                self._files.protect(written_files.texts_passed(site, frame.visible()))
            except PermissionError as error:
                file = error.filename2 or error.filename or "a file"
                self.refuse(f"Line {site.line} may change {file}, which is locked. Close it, or restart the kernel.")
        return runs

    def explain(self, error: Exception) -> str:
        """Why the way back failed; nothing if the error is the user's own, and deserves its traceback."""
        cell = self._trace.frame.stack()[0]
        is_edited = bool(self.report.edits or (cell in self.plans and self.plans[cell].alignment.notes))
        is_unmade = isinstance(error, NameError) and error.name not in self._baseline.bound
        if (is_edited or is_unmade) and not self._forgiven:
            return ""
        line = f"Line {cell.site.line} (`{clip(cell.site.text, 50)}`)" if cell.site else "The checkpoint"
        return self._forgiven or f"{line} raised an error during the resume: {clip(_text.cause(error), 300)}."

    def _runs(self, frame: Frame, site: Site) -> bool:
        if frame.rerun_whole and (isinstance(frame.rerun_whole, Scope) or frame.rerun_whole.holds(site)):
            return not site.is_output
        plan, frame.rerun_whole = self.plans[frame], None
        if plan.current and plan.current is plan.path:
            self.lose_the_way(frame)
        self._observer.check()
        self._end_entry(frame)
        if line := plan.take(site, frame.loops):
            if plan.is_last and line is plan.path:
                self.arrive(frame, None)
                return True
            return self._run_again(frame, line)
        ahead = plan.next_in(frame.loops)
        if ahead and site.holds(ahead.site):
            return True
        return site in plan.alignment.added and plan.is_in_last_passes(frame.loops) and self._run_new(frame, site)

    def decided(self, frame: Frame, site: Site) -> bool:
        plan = self.plans.get(frame)
        if frame.rerun_whole or not plan:
            return False
        return not (plan.current and (plan.current is plan.path or plan.is_open(site, frame.loops)))

    def branch(self, frame: Frame, site: Site) -> bool:
        return self.plans[frame].arm_ahead(site) == "body"

    def attempted(self, frame: Frame, site: Site) -> None:
        ahead = self.plans[frame].next_in(frame.loops) if frame.is_replayed and not frame.rerun_whole else None
        if ahead and site.arm_towards(ahead.site) == "handlers":
            raise _Jump(next(handler for handler in ahead.site.ancestors() if handler.parent is site))

    def forgives(self, frame: Frame) -> bool:
        """A statement from after training began may fail. Its results are in the checkpoint, or missed on arrival."""
        plan = self.plans.get(frame)
        if not plan or not (line := plan.current) or line is plan.path:
            return False
        if line.record.early or line.site.is_structural or line.site in plan.alignment.changed:
            return False
        if line.record.built and isinstance(error := sys.exception(), Exception) and not self._forgiven:
            self._forgiven = (
                f"`{clip(line.site.text, 50)}` raised an error during the resume: {clip(_text.cause(error), 300)}."
            )
        return True

    def runs_unwatched(self, frame: Frame, site: Site) -> bool:
        plan = self.plans.get(frame)
        if plan is None or site.comprehension:
            return plan is None or site not in plan.open_loops
        return bool(frame.rerun_whole) and (plan.current is None or plan.current.record.early)

    def has_result(self, caller: Frame, scope: Scope) -> bool:
        plan = self.plans.get(caller)
        if caller.rerun_whole or not plan or not plan.calls or plan.calls[0][0] != scope.name or not caller.entry:
            return False
        name, worked, saved = plan.calls.pop(0)
        self._is_earlier_call = not worked
        if worked:
            caller.entry.calls.append(Call(name, worked, self.state.value(saved, f"{name}()")))
        return bool(worked)

    def kept_result(self, frame: Frame, name: str) -> object:
        frame = next(one for one in reversed(frame.stack()) if one.is_replayed)
        line = self.plans[frame].current
        work = max([self._journal.work, *(loop.pass_work for loop in frame.loops if loop.site.comprehension)])
        for kept in self._kept_results if line else ():
            its_name, serial, its_work, saved = kept
            if line and (its_name, its_work) == (name, work) and serial > line.record.serial:
                self._kept_results.remove(kept)
                self.state.restorer.pending = set()  # no statement is going to make it
                value = self.state.value(saved, name)
                self._journal.kept_results.append(KeptResult(name, serial, work, value))
                return value
        return UNBOUND

    def expects(self, caller: Frame, name: str) -> bool:
        plan = self.plans.get(caller)
        if caller.rerun_whole or not plan:
            return False
        depth = len(caller.stack())
        return name in [*(record.name for record in self._records[depth : depth + 1]), *(one[0] for one in plan.calls)]

    def enter(self, frame: Frame) -> None:
        caller, depth = frame.caller, len(frame.stack()) - 1
        assert caller
        plan, is_earlier, self._is_earlier_call = self.plans.get(caller), self._is_earlier_call, False
        is_on_path = plan and plan.path and plan.current is plan.path and not caller.rerun_whole and not is_earlier
        is_next = depth < len(self._records) and self._records[depth].name == frame.scope.name
        if not (plan and is_on_path and is_next and len(caller.loops) == len(plan.open_loops)):
            frame.rerun_whole = frame.scope
            return
        record = self._records[depth]
        self._plan(frame, depth)
        frame.work = record.work
        self._journal.enter(frame, record.serial)
        has_other_parameters = not same(record.signature, frame.scope.signature)
        if (caller.entry and caller.entry.editable) or has_other_parameters:
            self._edits.note_call(frame, record.arguments)
        if has_other_parameters:
            self.report.edits.append(f"the parameters of `{frame.scope.name}` are now `{clip(frame.scope.signature)}`")

    def open(self, frame: Frame, loop: Loop, source: Any) -> None:
        plan, site = self.plans.get(frame), loop.site
        is_open = bool(plan and not frame.rerun_whole and plan.is_open(site, frame.loops))
        if plan and is_open and (not site.comprehension or plan.current is plan.path):
            saved = plan.open_loops[site]
            self._trace.roles.classify(loop, frame, source, self._trace.step)
            loop.role = saved.role
            self._trace.start_loop(frame, loop, source)
            loop.work, loop.pass_work, loop.first_call = saved.work, saved.pass_work, saved.first_call
        elif plan and not frame.rerun_whole and not site.comprehension:
            self._journal.drop(frame, [frame.entry] if frame.entry else [])
            loop.role, loop.first_entry, frame.entry = Role.OUTER, len(frame.entries), None
        else:
            self._trace.roles.classify(loop, frame, source, None)
            if loop.role is Role.STEP and not loop.is_guess and self._is_on_path(frame):
                self.refuse(f"The loop on line {site.line} would train again before the run is back where it stopped.")
            loop.role, loop.iterator = Role.INNER, None if site.kind == "While" else as_it_stands(iter(source))

    def more(self, frame: Frame, loop: Loop) -> bool | None:
        """Whether to make another pass; None once the run has arrived, and the loop goes on for real."""
        plan = self.plans[frame]
        frame.rerun_whole = None
        if not loop.site.comprehension:
            self._end_entry(frame)
            plan.abandon_pass(loop)
        saved = plan.open_loops.get(loop.site) if loop.header or loop.site.comprehension else None
        ahead = plan.next_in(frame.loops[:-1])
        pass_id = ahead.passes.get(loop.site) if ahead else None
        self._inside, self._has_item = loop, False
        if pass_id is not None and not (saved and saved.inside and pass_id == saved.pass_id):
            loop.pass_id = pass_id
            return True
        if saved is None:
            return False
        if loop.is_inside:
            self.leave(frame)
            return None
        if not saved.inside:
            self.arrive(frame, loop)
            return False if self.has_been_left else None
        self._catch_up(loop, saved)
        self._has_item = loop.is_inside = True
        if loop.site.kind == "While" and plan.take(loop.site, frame.loops) is plan.path and plan.path:
            self._inside, frame.site = None, loop.site
            self._run_again(frame, plan.path)
        return True

    def has_item(self, frame: Frame) -> bool:
        return frame.loops[-1].role is Role.INNER or self._has_item

    def is_inside(self, frame: Frame) -> bool:
        return frame.loops[-1] is self._inside if frame.loops else False

    def leave(self, frame: Frame) -> None:
        plan = self.plans[frame]
        if not plan.is_last or plan.path or len(frame.loops) != len(plan.open_loops):
            self.lose_the_way(frame)
        frame.rerun_whole = None
        self._end_entry(frame)
        self.arrive(frame, None)

    def lose_the_way(self, frame: Frame) -> NoReturn:
        if isinstance(error := sys.exception(), Exception) and error is not frame.handled and frame.scope.is_library:
            self.refuse(f"`{frame.scope.name}` met an error during the resume: {clip(_text.cause(error), 300)}.")
        where = "The cell" if frame.caller is None else f"`{frame.scope.name}`"
        self.refuse(f"{where} no longer leads to the loop in which the run stopped.")

    def refuse(self, message: str) -> NoReturn:
        self._trace.unwinding = True
        raise Refusal(ResumeRefused(message))

    def _plan(self, frame: Frame, depth: int) -> None:
        is_innermost = depth == len(self._records) - 1
        statement = self.record.statement if is_innermost else None
        try:
            plan = ReplayPlan(self._records[depth], frame.scope, is_innermost=is_innermost, statement=statement)
        except ResumeRefused as error:
            self.refuse(str(error))
        self.report.edits += plan.alignment.notes
        self.plans[frame], frame.is_replayed = plan, True

    def _is_on_path(self, frame: Frame) -> bool:
        plan = next(self.plans[open_frame] for open_frame in reversed(frame.stack()) if open_frame.is_replayed)
        return plan.current is plan.path

    def _run_again(self, frame: Frame, line: PlannedStatement) -> bool:
        plan, site, record = self.plans[frame], line.site, line.record
        self._journal.work, self._journal.steps = record.work, record.steps
        is_source = plan.is_open(site, frame.loops) or (line is plan.path and site.last > site.index)
        if not record.rerun or (not is_source and line is not plan.path and self._is_done_already(frame, line)):
            if record.rerun:
                self._carry_over(frame, line)
                return False
            passes = tuple(record.passes)
            frame.entries.append(
                Entry(record.serial, site, passes, record.work, record.steps, record.early, rerun=False)
            )
            return site.is_compound
        self._set_pending(frame, str(record.serial))
        self._guarded(lambda: self.state.show_as_seen(frame, record.seen, site.reads, is_source=is_source))
        self._trace.rng.restore(self.state.saved_state.states(record.random))
        entry = self._journal.begin(frame, site, record.serial)
        entry.is_early, entry.whole = record.early, record.whole
        if entry.whole:
            frame.rerun_whole = site
            self._journal.look(frame, entry, site.all_reads)
        inner = frame.scope.sites[site.index : site.last + 1] if entry.whole else [site]
        is_changed = self._set_up.has_other_ranks or any(part in plan.alignment.changed for part in inner)
        entry.editable = is_changed or self._edits.reaches(frame, entry)
        return True

    def _carry_over(self, frame: Frame, line: PlannedStatement) -> None:
        """A statement that need not run in this kernel stays in the journal, since a new kernel would need it."""
        record = line.record
        self._guarded(lambda: self.state.show_as_seen(frame, record.seen, frozenset(), is_source=False))
        entry = self._journal.begin(frame, line.site, record.serial)
        entry.is_early, entry.whole, entry.built = record.early, record.whole, record.built
        entry.rebuilds = record.rebuilds
        frame.entry = None

    def _run_new(self, frame: Frame, site: Site) -> bool:
        if site.is_jump or site.is_output:
            return False
        effects = self._trace.roles.reader.of_code([site.node], frame.visible(), frame.scope.module)
        if effects.trains or effects.update:
            return False
        entry = self._journal.begin(frame, site)
        entry.editable, entry.whole, frame.rerun_whole = True, site.is_compound, site
        return True

    def _is_done_already(self, frame: Frame, line: PlannedStatement) -> bool:
        """In the kernel that ran it, a statement such as `opt.add_param_group(...)` has had its effect."""
        if line.site.kind == "FunctionDef" and frame.caller is None and line.site.binds <= self.redefined:
            return True
        variables = frame.visible()
        read = (id(kinds.unwrapped(variables[name])) for name in line.site.all_reads if name in variables)
        inner = frame.scope.sites[line.site.index : line.site.last + 1] if line.record.whole else [line.site]
        undoes_one = self._has_skipped_structure and any(site.text.endswith(".remove()") for site in inner)
        is_done = (line.record.rebuilds or any(site.is_structural for site in inner)) and (
            undoes_one or not self._baseline.survivors.isdisjoint(read)
        )
        self._has_skipped_structure |= is_done
        return is_done

    def _end_entry(self, frame: Frame) -> None:
        entry, line = frame.entry, self.plans[frame].current if frame.is_replayed else None
        if entry is None:
            return
        self._journal.end(frame)
        if entry.editable:
            self._edits.note_statement(frame, entry, line.record.results if line else None)

    def _set_pending(self, frame: Frame, serial: str) -> None:
        later = self._records[len(frame.stack()) :]
        pending = {str(entry.serial) for record in later for entry in record.entries if entry.rerun}
        pending |= {serial, *(str(record.serial) for record in later)}
        self.state.restorer.pending = pending | (self.plans[frame].makers() if frame.is_replayed else set())

    def _catch_up(self, loop: Loop, saved: LoopRecord) -> None:
        loop.passes, loop.pass_id = saved.passes, saved.pass_id
        loop.pass_backwards = -1 if saved.has_trained else self._trace.backwards
        if loop.draws is None or saved.draws is None:
            return
        if loop.span is not None and len(loop.span) == saved.total and saved.total < saved.passes:
            ranges.resize(loop, saved.total)  # shortened during this very pass
        loop.draws.follow(self.state.position(saved.draws))
        loop.draws.catch_up(saved.draws["count"] - saved.inside)
        if saved.inside:
            try:
                self._trace.item = loop.draws.draw()
            except StopIteration:
                self.end_if_finished()
                self.refuse(f"`{clip(loop.site.text)}` now ends before pass {saved.passes}, in which the run stopped.")
        loop.draws.stop_following()
        if loop.draws.differs:
            name = loop.name or f"`{clip(loop.site.text)}`"
            self.report.reasons.append(f"{name} gives other data than it did. {SAME_DATA}")

    def catch_up(self, frame: Frame, loop: Loop) -> None:
        self._catch_up(loop, self.plans[frame].open_loops[loop.site])

    def saved_fit(self, frame: Frame) -> SavedFit:
        if not frame.is_replayed:
            self.refuse(f"{frame.scope.name} would train before the run is back where it stopped.")
        record = self.plans[frame].record
        opened = self.state.saved_state.states(record.opened)
        is_finished = self.restore_the_end is not None and not self.has_a_new_length(frame)
        is_between_epochs, is_validating = len(record.loops) == 1, record.loops[-1].role is Role.SIDE
        validation = self.state.saved_state.states(record.validation_opened) if is_validating else None
        epochs, loaders = record.loops[0].passes, self.state.decoded(record.loaders) or {}
        return SavedFit(dict(record.note), epochs, opened, is_between_epochs, is_finished, validation, loaders)

    def has_a_new_length(self, frame: Frame) -> bool:
        """Whether one of the open loops that Finish had cut has."""
        edited = [match[1] for edit in self.report.edits if (match := re.match(r"`([^`]*)` was ", edit))]
        return any(
            self.plans[one].has_a_new_length(loop, [*edited, *one.edits]) for one in frame.stack() for loop in one.loops
        )

    def note_edit(self, edit: str, note: str) -> None:
        self.report.edits.append(edit)
        self.report.notes += [note] * bool(note)

    def note_reason(self, reason: str) -> None:
        self.report.reasons.append(reason)

    def restore_ahead(self, frame: Frame) -> None:
        self.state.restorer.pending = set()
        self._guarded(lambda: self.state.check_fit(frame.stack()))
        self._before_restoring()
        self._guarded(lambda: self.state.restore_ahead(frame.stack()))

    def _before_restoring(self) -> None:
        if not self._has_begun_restoring:
            self._has_begun_restoring = True
            self._observer.before_restoring(self.record)

    def end_if_finished(self) -> None:
        if self.restore_the_end:
            self.restore_the_end()

    def arrive(self, frame: Frame, loop: Loop | None) -> None:
        """At the top of the loop; or, with none, before a statement."""
        frames, record = frame.stack(), self.record
        loops = {
            one: plan.open_loops[one.site]
            for open_frame in frames
            if (plan := self.plans.get(open_frame))
            for one in open_frame.loops
        }
        self.state.restorer.pending = set()
        self._guarded(lambda: self.state.check_fit(frames))
        if loop:
            self._catch_up(loop, loops[loop])
        self.state.catch_up_iterators()
        for path in self._files.still_open():
            self.refuse(
                f"The cell opens {_text.path(path)} afresh, through a library that cannot go on with the file as the "
                f"run left it. {written_files.ADVICE}.{self._files.whereabouts(path)}"
            )
        self._before_restoring()
        self._baseline.process.restore(record.process, is_at_a_loop=record.statement is None)
        self._guarded(lambda: self.state.restore_all(frames, loops))
        self.state.verify(frames)
        if self._forgiven and self.report.reasons:
            self.report.notes.append(self._forgiven)
        self.state.note_empty_figures(frames)
        self._journal.work, self._journal.steps = record.work, record.step
        self._baseline.note_restored(record.frames[0].variables)
        self.report.edits += [  # whatever has changed it: the setting may be one that no checkpoint holds
            f"`{clip(one.site.text)}` had {saved.total:,} passes and now has {len(one.span):,}"
            for one, saved in loops.items()
            if one.span is not None and saved.total is not None and saved.total != len(one.span)
            if not (one.site.is_library and one.draws and one.draws.differs)  # which is no change of the user's
        ]
        self._restore_the_finish(loops)
        lengths.estimate(frame)
        self._observer.arrived(frame, loop)
        self._trace.replay = None
        for open_frame in frames:
            open_frame.is_replayed = False
            self._trace.set_pace(open_frame)
        if self._trace.watcher and self._trace.step and self._trace.step_frame:
            self._trace.watcher.loop_opens(self._trace.step_frame, self._trace.step)

    def _restore_the_finish(self, loops: dict[Loop, LoopRecord]) -> None:
        trace, record = self._trace, self.record
        if self.restore_the_end and any(saved.cut for saved in loops.values()):
            return  # it goes on only if it has a new length, and then as if Finish had not been asked for
        trace.finish.is_waiting = record.wants_to_finish and not self.restore_the_end
        trace.finish.step = record.finished_early_at
        for loop, saved in loops.items():
            loop.is_cut = saved.cut
        if finishing.is_under_way(trace):
            self.report.notes.append("Finish had been asked for, so the run leaves its training loops.")
        finishing.keep_watching(trace)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            with torch.inference_mode(False):  # what is made in that mode could never be trained
                action()
        except ResumeRefused as error:
            self.refuse(str(error))
