"""Chooses where a run starts: afresh, or from which checkpoint; and tells the user how exact that is."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from .. import _text
from .._errors import ResumeRefused, TrainingError
from .._health import resources
from .._metrics.repeated_steps import Outcome, RepeatedSteps
from .._replay.setup_draws import Restoring
from .._replay.undo import Undo
from .._source.lineage import changed_in_place
from .._source.sites import Definition, last_name, names_read
from .._state import closures, randomness
from .._state.marks import Marks
from .._state.report import Report
from .._store.attempts import METRICS, Attempt, size_of
from . import checkpoint
from .advice import resume_line
from .checkpoint import Checkpoint
from .frames import Frame, Loop
from .loading import load_variables
from .loop_hooks import Unwind
from .replay import Refusal, Replay
from .status import Bar, Written

if TYPE_CHECKING:
    from .session import Session

_EARLIER = "at an earlier resume, "
_HARMLESS_CALLS = {"len", "min", "max", "abs", "int", "float"}


class Finished(Unwind):
    """The run had finished, and its end state is back."""


class Resume:
    def __init__(self, session: Session) -> None:
        self.has_only_restored = False
        self._session = session
        self._checkpoint: Checkpoint | None = None
        self._attempt: Attempt | None = None
        self._replay: Replay | None = None
        self._has_arrived = False
        self._report = Report()
        self._undo: Undo | None = None

    def find(self) -> bool:
        """Choose the checkpoint, and give the notebook what its set-up had drawn when that run began."""
        team = self._session.team
        if team.is_leader:
            self._choose()
        path = team.first(self._checkpoint and self._checkpoint.path)
        if path and not team.is_leader:
            self._checkpoint = Checkpoint.read(path, team.rank)
        session = self._session
        if self._checkpoint:
            self._undo = Undo(session.marks.namespace, resources.memory_bounds()[1] // (3 * team.size))
            with checkpoint.well_formed(self._checkpoint.path), torch.inference_mode(False):
                self._restore_draws(self._checkpoint, self._undo)
        if (
            not session.draws.record
            and not (self._checkpoint and self._checkpoint.contents["format"] == 1)
            and self._has_one_set_up()
        ):
            session.draws.capture()
        return path is not None

    def _has_one_set_up(self) -> bool:
        """Under torchrun each rank runs its own, which may draw other data on purpose."""
        return self._session.team.size == 1 or bool(self._session.options.ranks)

    def _restore_draws(self, found: Checkpoint, undo: Undo) -> None:
        session, record, report = self._session, found.moment.record, self._report
        report.unedited = session.draws.unedited(record.get("code", {}))
        report.is_same_python = record.get("python") == closures.PYTHON
        if record.get("set_up") and self._has_one_set_up():
            namespace, names = session.marks.namespace, names_read([session.cell.tree])
            reached = (
                names | Marks(namespace).inspect({name: namespace[name] for name in names & namespace.keys()}).globals
            )
            restoring = Restoring(report, undo, reached, is_same_kernel=session.leftovers is not None)
            session.draws.restore(record["set_up"], found.contents.get("set_up"), found.path.parent, restoring)

    def _choose(self) -> None:
        session = self._session
        options, attempts = session.options, session.saver.folder.attempts()
        if options.source:
            self._checkpoint = checkpoint.at_path(options.source, self._warn)
        elif options.resume:
            self._checkpoint, self._attempt = checkpoint.newest_sound(attempts, self._warn) or (self._elsewhere(), None)
        elif (last := next((a.last for a in reversed(attempts) if a.last), None)) and not last.finished:
            session.tell(
                f"Starting afresh. An unfinished attempt (step {last.step:,}) is on disk and is kept; "
                f"`{resume_line(options)}` would have continued it, and `%train list` shows it."
            )

    @contextlib.contextmanager
    def entering(self) -> Iterator[None]:
        session, found = self._session, self._checkpoint
        if found is None:
            session.saver.begin(None, 0)
            yield
            return
        undo, baseline = self._undo, session.baseline
        assert undo
        undo.names |= baseline.names | baseline.globals | baseline.assigned_by_functions
        undo.keep_all(baseline.marks, changed_in_place([session.cell.tree]))
        try:
            self._prepare(found)
            yield
            if session.tracer.replay:
                session.tracer.replay.lose_the_way(session.tracer.frame)
        except (Unwind, KeyboardInterrupt, Exception) as error:
            if self._has_arrived:
                raise
            if self._replay:
                self._replay.close(is_giving_up=True)
            changed = undo.restore() + self._advanced()
            if not isinstance(error, Refusal | Exception):
                raise
            self._refuse(error.error if isinstance(error, Refusal) else error, found, changed)
        finally:
            if self._replay:
                self._replay.close()
            self._checkpoint = self._replay = self._undo = None

    def _advanced(self) -> list[str]:
        """The set-up's iterators that the way back has drawn from."""
        session = self._session
        drawn = [draws for draws in session.tracer.iterators.all() if draws.count > draws.head_start.count]
        return [
            mark.origin for draws in drawn if (mark := session.marks.of(draws.get())) in session.baseline.marks and mark
        ]

    def _refuse(self, error: Exception, found: Checkpoint, changed: list[str]) -> None:
        path = _text.argument(_text.path(found.path))
        advice = (
            f"`%train load {path}` loads the state into objects that fit it, without training; plain "
            "`%%train` starts afresh."
        )
        state = "Nothing was changed."
        if changed:
            state = f"Only {_text.names(changed)} changed on the way: run the cell that makes it again."
        if isinstance(error, ResumeRefused):
            raise ResumeRefused(f"Cannot resume. {error}\n{state} {advice}") from None
        if isinstance(error, TrainingError):
            raise error
        if self._replay and (why := self._replay.explain(error)):
            raise ResumeRefused(f"Cannot resume. {why}\n{state} {advice}") from error
        self._warn(f"The error below came up on the way back to step {found.step:,}. {state} {advice}")
        raise error

    def _elsewhere(self) -> Checkpoint | None:
        session = self._session
        attempts, namesake = checkpoint.of_other_notebooks(session.options, session.saver.cell)
        if found := checkpoint.newest_sound(attempts, self._warn):
            session.tell(f"Found this run under the notebook name `{found[1].folder.parent.parent.name}`.")
            return found[0]
        hint = ""
        if namesake:
            hint = (
                " Another notebook has a run of this name: `--from "
                f"{_text.argument(_text.path(namesake.folder))}` continues it."
            )
        session.tell(
            f"There is no checkpoint of `{session.options.name}` to resume, so it starts from the beginning.{hint}"
        )
        return None

    def _prepare(self, found: Checkpoint) -> None:
        session = self._session
        if found.is_finished and found.loop_end is None:
            self._restore_the_end(found, self._report)
        replay = self._replay = Replay(
            found.loop_end or found.moment,
            session.tracer,
            session.marks,
            session.baseline,
            session.team.size,
            self._report,
        )
        replay.on_arrival, replay.check = self._arrive, self._check
        replay.revival.restorer.on_lost_graph = functools.partial(_lose_a_graph, weakref.ref(session))
        replay.has_been_left = not found.is_finished and found.moment.record.get("break") is not None
        saved = replay.revival.moment.record.get("replicas", {})
        replay.before_restoring = lambda: session.replicas.restore(saved, replay.report.reasons)
        session.tracer.chance.on_progress = self._show_progress
        session.tracer.replay = replay
        for iterator, trail in session.leftovers.iterators if session.leftovers else ():
            session.tracer.iterators.inherit(iterator, trail)
        session.set_activity("catching up")
        replay.prepare(session.host.history)
        self._check_the_rest_of_the_draw(found, replay.fixtures)

    def _check_the_rest_of_the_draw(self, found: Checkpoint, restored: list[str]) -> None:
        """The run's own part of a split is back, and the other parts are not."""
        session = self._session
        names = {re.split(r"\W", origin, maxsplit=1)[0] for origin in restored}
        if others := session.draws.beside(names, session.baseline.names | session.baseline.globals):
            text = (
                f"the set-up drew {_text.names(others)} anew, so it may hold rows that were trained on. Give the "
                "set-up a seed"
            )
            if found.contents["format"] == 1:
                self._report.notes.append(f"Note that {text}.")
            else:
                self._report.reasons.append(text)

    def _check(self) -> None:
        if self._session.wanted == "stop":
            self._session.tracer.unwinding = True
            raise Unwind

    def _show_progress(self, done: int, total: int) -> None:
        self._session.progress.bars = (Bar("catching up", done, total),)
        self._check()

    def _arrive(self, frame: Frame, loop: Loop) -> None:
        session, found, replay = self._session, self._checkpoint, self._replay
        assert found
        assert replay
        self._has_arrived = True
        session.progress.bars = ()
        if found.is_finished and not self._is_longer(frame, loop, replay):
            self._restore_the_end(found, replay.report)
        replay.close()
        if session.team.is_leader:
            replay.revival.restore_logs(frame.stack(), session.baseline)
        self._undo = None
        if not (replay.report.reasons or found.is_finished):
            self._compare_repeated_steps(found, is_edited=bool(replay.report.edits))
        session.saver.begin(self._attempt, found.step, self._adopt(found))
        session.tracer.has_stepped = True
        session.first_step()
        session.progress.update(frame, found.step, 0.0, 0.0)
        session.look()
        start = "The run had finished, and its loop is now longer. " if found.is_finished else ""
        self._seed_a_new_rank(found, replay.report)
        if self._is_the_spokesman(replay.report, found):
            place = f"{session.status().position} from {_text.path(found.path)}"
            session.tell(
                f"{start}Resumed at {place}: {replay.report.verdict()}", is_warning=bool(replay.report.reasons)
            )
        self._checkpoint = self._replay = None

    def _compare_repeated_steps(self, found: Checkpoint, *, is_edited: bool) -> None:
        if self._session.team.is_leader:
            on_outcome = functools.partial(_tell_of_repeats, weakref.ref(self._session), is_edited)
            repeats = RepeatedSteps(found.path.with_name(METRICS), found.moment.record["metrics"]["bytes"], on_outcome)
            self._session.figures.repeats = repeats if repeats.is_waiting else None

    def _seed_a_new_rank(self, found: Checkpoint, report: Report) -> None:
        rank = self._session.team.rank
        if rank >= found.ranks and found.has_a_stream_for_each_rank():
            randomness.branch_off(rank)
            report.reasons.append("its random state is a new one")
        elif rank >= found.ranks:
            report.reasons.append(f"its random state is a copy of rank {found.ranks - 1}'s")

    def _is_the_spokesman(self, report: Report, found: Checkpoint) -> bool:
        """Settle the verdict. The leader speaks for all ranks, and so needs their reasons."""
        team = self._session.team
        saved = found.moment.record.get("reasons") or ()
        # Without their advice, which can no longer be followed.
        earlier = [why.removeprefix(_EARLIER).partition(". ")[0] for why in saved]
        now = {why.partition(". ")[0] for why in report.reasons}
        report.reasons += [_EARLIER + why for why in earlier if why not in now]
        first, *others = team.gather(report.reasons)
        news = [(rank, why) for rank, reasons in enumerate(others, 1) for why in reasons if why not in first]
        report.reasons += [f"on rank {rank}, {why}" for rank, why in news]
        self._session.resumed(report.reasons)
        return team.is_leader

    def _adopt(self, found: Checkpoint) -> Path:
        session, record = self._session, found.moment.record
        session.figures.adopt(record["metrics"], found.step)
        session.clock.before, session.began = record["elapsed"], record.get("began", 0.0)
        session.clock.start()
        written_at = min(found.path.stat().st_mtime, time.time())
        session.checkpoint = Written(found.path, found.step, size_of(found.path), written_at)
        session.supervisor.step[0] = found.step
        return found.path.with_name(METRICS)

    def _is_longer(self, frame: Frame, loop: Loop, replay: Replay) -> bool:
        if not (replay.report.edits or frame.edits) or frame.script is None:
            return False
        broke_at = replay.revival.moment.record["break"]
        if broke_at is None and loop.draws:
            return loop.total > loop.passes if loop.total is not None else loop.draws.has_more()
        if broke_at is None:
            return bool(_evaluate(loop.site.header[0], frame))
        site = frame.script.alignment.sites.get(broke_at)
        if site and (
            site.parent is None or site.parent.kind != "If" or _evaluate(site.parent.header[0], frame) is not False
        ):
            return False
        is_plain = site is None or site.parent is None or site.parent.last == loop.site.last or not loop.is_inside
        if not is_plain or loop.role.value == "outer":
            replay.report.reasons.append("the loop's last pass was cut short by `break`, and is not completed")
        return True

    def _restore_the_end(self, found: Checkpoint, earlier: Report) -> None:
        session, report = self._session, Report(unedited=earlier.unedited, is_same_python=earlier.is_same_python)
        self._has_arrived = self.has_only_restored = session.tracer.unwinding = True
        definitions = [
            node for node in session.cell.tree.body if isinstance(node, Definition | ast.Import | ast.ImportFrom)
        ]
        missing: list[ast.stmt] = [
            node for node in definitions if not session.scope.site_of[node].binds <= session.marks.namespace.keys()
        ]
        with contextlib.suppress(Exception):  # one that needs a result of the cell is reported as missing below
            exec(compile(ast.Module(missing, []), session.cell.filename, "exec"), session.marks.namespace)
        edits = session.tracer.frame.edits
        with torch.inference_mode(False):
            load_variables(found.moment, session.marks, report, skipped=edits.keys(), strict=False, is_resuming=True)
        randomness.restore(found.moment.states(found.moment.record["random"]), randomness.global_generators())
        if self._replay:
            self._replay.close()
        session.figures.read_from(self._adopt(found))
        session.figures.resumed_at.pop()
        session.tracer.journal.steps = found.step
        report.reasons += found.moment.record["problems"]
        if not self._is_the_spokesman(report, found):
            raise Finished
        gaps = f" Not restored:{_text.bullets(report.reasons)}" if report.reasons else ""
        more = "To train more, make the loop longer"
        if found.moment.record.get("lacked_memory"):
            more = (
                "Memory was too short to keep the state as the loop ended, so a longer loop cannot go on from there. "
                "To train more, run plain `%%train` now"
            )
        session.tell(
            f"This run had finished at step {found.step:,}, so nothing was trained. Its end state is back, from "
            f"{_text.path(found.path)}.{gaps}\n{more}; to start afresh, drop `--resume`.",
            is_warning=bool(gaps),
        )
        raise Finished

    def _warn(self, text: str) -> None:
        self._session.tell(text, is_warning=True)


def _lose_a_graph(reference: Callable[[], Session | None], path: str) -> None:
    why = (
        f"`{path}` had a graph, which cannot be saved, and a backward pass has now reached it. Call backward() in the "
        "step that makes it"
    )
    if (session := reference()) and why not in (session.reasons or ()):
        session.resumed([why])
        session.tell(f"The resume is approximate after all: {why}.", is_warning=True)


def _tell_of_repeats(reference: Callable[[], Session | None], is_edited: bool, outcome: Outcome) -> None:
    if (session := reference()) is None:
        return
    if not outcome.difference:
        steps = f"{outcome.steps:,} steps" if outcome.steps > 1 else "1 step"
        session.tell(f"Checked: the {steps} repeated since the checkpoint gave the same losses as the first time.")
    elif is_edited:
        session.tell(f"The repeated steps differ, which your changes may explain: {outcome.difference}.")
    else:
        why = (
            f"{outcome.difference}. Either the kernels are not deterministic, or some state is out of reach; "
            "`python -m interruptible_kernel NOTEBOOK.ipynb --check` tells which"
        )
        session.resumed([why])
        session.tell(f"The resume is approximate after all: {why}.", is_warning=True)


def _evaluate(test: ast.AST, frame: Frame) -> bool | None:
    """None for a test that may do something, such as counting towards early stopping."""
    if any(isinstance(node, ast.Call) and last_name(node.func) not in _HARMLESS_CALLS for node in ast.walk(test)):
        return None
    assert isinstance(test, ast.expr)
    return bool(eval(compile(ast.Expression(test), "<test>", "eval"), dict(frame.visible())))
