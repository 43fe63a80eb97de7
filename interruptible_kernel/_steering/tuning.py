"""Changes optimizer settings between two steps, and keeps them through checkpoints.

A setting is written into the optimizer, and one of torch's schedulers is rescaled with it. Where other code assigns the
setting, it is held instead: see `_steering/optimizers/holding.py`.
"""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from .. import _log, _text
from .._control.changes import Change, Value
from .._distributed.ranks import Ranks
from .._errors import BadInput
from .._source.sites import Scope
from .._state.settings import Setting
from .._state.tuning_record import OptimizerRecord, SetRecord, TuningRecord
from .._state.walk import variable_of
from .._tracing.baseline import Baseline
from .._tracing.fit_frame import FitFrame
from .._tracing.frames import Frame, Loop
from .._tracing.trace import Trace
from .optimizers import given, plans, reach, schedules, set_up
from .optimizers.access import Optimizer
from .optimizers.holding import Holding, in_use
from .optimizers.reach import Reached
from .optimizers.watching import Watch


class Tuner:
    """Belongs to the training thread."""

    def __init__(self, trace: Trace, baseline: Baseline, ranks: Ranks) -> None:
        self.kept = TuningRecord()  # all but the optimizers' own records
        self.unanswered: dict[tuple[str, str], list[str]] = {}  # the marks of unused edits, by optimizer and setting
        self.on_change: Callable[[], None] | None = None
        self.rate_factors: dict[int, float] = {}  # of held rates, by the id of the optimizer's `param_groups`
        self._trace, self._control, self._baseline, self._ranks = trace, trace.control, baseline, ranks
        self._records: weakref.WeakKeyDictionary[object, OptimizerRecord] = weakref.WeakKeyDictionary()
        self._holding = Holding(self._stranger_steps)
        self._watches: list[Watch] = []
        self._is_watching = self._has_met_a_stranger = False
        self._line = self._control.options.changes  # until it has been dealt with
        self._fit: Scope | None = None  # each fit has its own, which holds none of the user's objects
        self._at_the_pause: dict[tuple[str, str], list[Value]] = {}
        self._settings: dict[str, Setting] = {}
        trace.on_training_loop = self._loop_opens

    # For the run's other parts

    def note_set_up(self, feeds: dict[str, list[str]], history: Sequence[str]) -> None:
        """Before the cell runs. `feeds` has the run's variables that were made from each of the set-up's."""
        self.kept.set_up = set_up.typed_settings(feeds, self._baseline, self._trace.registry, history)
        names = set(map(variable_of, self.kept.set_up))
        self.kept.feeds = {name: made for name, made in feeds.items() if name in names}

    def take_request(self) -> None:
        """Every rank calls it just before a checkpoint that was asked for."""
        control = self._control
        with control.lock:
            asked, control.changes = control.changes, ()
        if not (changes := self._ranks.first(asked)):
            return
        try:
            plan = self.check(changes)
            control.changes_outcome = "" if changes[0].is_only_checked else self._set(plan)
        except BadInput as error:
            control.changes_outcome = BadInput(f"{error} Nothing was changed.")

    def step_done(self) -> None:
        """After each step, so it has to be cheap."""
        if self._is_watching:
            self._look()

    def pause_begins(self) -> None:
        self._at_the_pause = self._present()

    def pause_ends(self) -> None:
        """Says so if a setting that was assigned by hand will not last."""
        before = self._at_the_pause
        if edited := [pair for pair, now in self._present().items() if before.get(pair, now) != now]:
            found = self.find(with_writers=True)
            for one, key in [(one, key) for one in found for name, key in edited if name == one.name]:
                self._note_an_edit(one, key, before[one.name, key], plans.label(one, key, found))
            self._changed(found)

    def record(self) -> TuningRecord:
        """For a checkpoint, which must hold the optimizers' own values and not held ones."""
        self._holding.lift()
        return copy.deepcopy(replace(self.kept, optimizers={one.name: self.record_of(one) for one in self.find()}))

    def settings(self) -> dict[str, Setting]:
        """What the optimizers in reach were given, and what has been set since, for comparing attempts."""
        with _log.ignoring(Exception, "reading the optimizers' settings"):
            found = self.find()
            self._settings = {
                plans.label(one, key, found): value
                for one in found
                for key, value in given.for_comparing(one, self.record_of(one, keeps=False)).items()
            } or self._settings
        return dict(self._settings)

    def release(self) -> None:
        """The run has ended."""
        if self._line and not (self._trace.unwinding or self._control.error or self._control.wanted == "stop"):
            self._tell(
                f"`--set {_line(self._line)}` was not used: the run reached no training loop with an optimizer.",
                is_warning=True,
            )
        self._holding.close()
        self._trace.on_training_loop = self.on_change = None
        self._watches, self._is_watching, self._line = [], False, ()

    # For a resume

    def find(self, *, with_writers: bool = False) -> list[Reached]:
        return reach.find(self._trace, self._baseline, with_writers=with_writers)

    def record_of(self, one: Reached, *, keeps: bool = True) -> OptimizerRecord:
        live = one.optimizer.get()
        if live in self._records:
            return self._records[live]
        record = given.read(one, self._trace.registry, is_before_training=False)
        return self._records.setdefault(live, record) if keeps else record

    def adopt(self, one: Reached, record: OptimizerRecord) -> None:
        self._records[one.optimizer.get()] = record

    def check(self, changes: Sequence[Change]) -> tuple[list[Reached], list[tuple[Reached, Change]]]:
        """Raises on every rank if one of them cannot make a change."""
        found, pairs, problem = self.find(with_writers=True), [], ""
        try:
            pairs = plans.match(changes, found) if changes else []
        except BadInput as error:
            problem = str(error)
        if problem := next(filter(None, self._ranks.gather(problem)), ""):
            raise BadInput(problem)
        return found, pairs

    def take_line(self) -> tuple[Change, ...]:
        line, self._line = self._line, ()
        return line

    def new_in(self, line: Sequence[Change], applied: Collection[str]) -> list[Change]:
        """`%train resume`, a retry and the cell itself all come with the line that the run was started with."""
        return [change for change in line if self._control.options.source or str(change) not in applied]

    def apply_line(self, line: Sequence[Change]) -> None:
        """Apply `--set`, but for what is in force already."""
        asked, steps = self.new_in(line, self.kept.line), self.kept.line
        found = self.find(with_writers=True)
        pairs = plans.match(asked, found) if asked else []  # not `check`: the ranks need not be here together
        self.kept.line = {str(change): self._control.step if change in asked else steps[str(change)] for change in line}
        for change in line:
            if change not in asked:
                self._decline(change, steps[str(change)], found)
        new = []
        for one, change in pairs:
            made = self.record_of(one).sets.get(change.key)
            is_in_force = made and made.value == change.value and (made.is_held or not made.is_contested)
            if made and is_in_force and not self._control.options.source:  # as by an earlier `%train set`
                self.kept.line[str(change)] = made.step
                self._decline(dataclasses.replace(change, optimizer=one.name * bool(found[1:])), made.step, found)
            else:
                new.append((one, change))
        if new:
            self._tell(self._set((found, new)))
            self._control.save()

    def watch(self, found: Sequence[Reached]) -> None:
        """From here on, hold what is held, and notice what overwrites the rest."""
        records = [(one, self.record_of(one)) for one in found]
        sets = [(one, key, made) for one, record in records for key, made in record.sets.items()]
        self._watches = [Watch(one, key) for one, key, made in sets if not (made.is_held or made.is_contested)]
        self._is_watching = bool(sets) or any(record.displaced for _, record in records)
        if sets:
            self._holding.watch([(one.optimizer, record.sets) for one, record in records])
        self.rate_factors.clear()
        for one, key, made in sets:
            if key == "lr" and made.is_held and made.factor is not None:
                self.rate_factors[id(vars(one.optimizer.get()).get("param_groups", one))] = made.factor

    def _present(self) -> dict[tuple[str, str], list[Value]]:
        return {(one.name, key): one.optimizer.read(key) for one in self.find() for key in one.optimizer.settings()}

    def _loop_opens(self, frame: Frame, loop: Loop) -> None:
        if self._trace.replay:
            self._fit = frame.scope
            return
        if isinstance(frame, FitFrame) and self._fit is not frame.scope:
            self._fit = frame.scope
            self._meet_the_optimizers_of_a_fit()
        if self._line and (not loop.is_guess or self.find()):
            try:
                self.apply_line(self.take_line())
            except BadInput as error:
                self._trace.unwinding = True
                raise BadInput(f"`--set` cannot be used. {error} Nothing was trained.") from None

    def _meet_the_optimizers_of_a_fit(self) -> None:
        for one in self.find():
            earlier = self._records.get(one.optimizer.get())
            if earlier is None or one.optimizer.library == "fastai":
                record = given.read(one, self._trace.registry, is_before_training=True)
                record.sets = earlier.sets if earlier else {}
                self.adopt(one, record)
            elif not self._trace.registry.of(one.optimizer.groups()[0]):
                earlier.is_as_made = False  # the code between two fits may have given it other settings

    def _set(self, plan: tuple[list[Reached], list[tuple[Reached, Change]]]) -> str:
        (found, pairs), step, lines = plan, self._control.step, []
        for one, change in pairs:
            lines.append(plans.make(one, change, self.record_of(one), step, plans.label(one, change.key, found)))
            self._answer(one, change.key)
        self._has_met_a_stranger = False
        self._changed(found)
        return f"From step {step + 1:,}:{_text.bullets(lines, 30) if lines[1:] else f' {lines[0]}'}"

    def _decline(self, change: Change, step: int, found: Sequence[Reached]) -> None:
        text = f"`{change}` was set at step {step:,}, and is not set again."
        for one in found:
            if change.key in one.optimizer.settings() and (not change.optimizer or one.answers_to(change.optimizer)):
                now = in_use(one.optimizer, change.key, self.record_of(one).sets.get(change.key))
                self._answer(one, change.key)
                if plans.shown([max(now)]) != plans.shown([change.value]):
                    name = plans.label(one, change.key, found)
                    text += f" `{name}` is {plans.shown(now)} by now; `%train set` would change that."
        self._tell(text)

    def _answer(self, one: Reached, key: str) -> None:
        self.kept.answered += self.unanswered.pop((one.name, key), [])

    def _changed(self, found: Sequence[Reached]) -> None:
        self.watch(found)
        if self.on_change:
            self.on_change()

    def _note_an_edit(self, one: Reached, key: str, before: list[Value], name: str) -> None:
        record, now = self.record_of(one), one.optimizer.read(key)
        if key == "lr" and one.optimizer.rates() in map(schedules.last_rates, one.schedulers + one.others):
            return  # the scheduler was stepped or loaded
        made, writer = record.sets.get(key), plans.writer_of(one, key, record)
        if key == "lr" and not writer:
            forgetful = filter(schedules.forgets_an_edit, schedules.outermost(one.schedulers))
            writer = next((f"`{type(scheduler).__name__}`" for scheduler in forgetful), "")
        if made and made.is_held:
            problem = f"The set at step {made.step:,} still applies, so steps do not use that value"
        elif writer:
            problem = f"{writer} also sets it, and may overwrite yours"
        else:
            is_held, scale = not one.optimizer.is_saved(key), made.scale if made else 1.0
            record.sets[key] = SetRecord(max(now), self._control.step, is_held=is_held, scale=scale)
            return
        if key == "lr" and not record.displaced:
            record.displaced = [rate for rate in before if not isinstance(rate, tuple)]
        if not any(change.key == key for change in self._control.changes):
            self._tell(
                f"`{name}` was assigned {plans.shown(now)} during the pause. {problem}. To make it last: "
                f"`%train set {name}={plans.shown([max(now)])}`.",
                is_warning=True,
            )

    def _look(self) -> None:
        self._holding.reset()
        for record in self._records.values():
            record.displaced = []
        for watch in [watch for watch in self._watches if not watch.is_intact()]:
            found = self.find()
            one = next((one for one in found if one.optimizer.owns(watch.optimizer.get())), None)
            if one and watch.adopt(one):
                continue
            self._watches.remove(watch)
            if one:
                made, name = self.record_of(one).sets[watch.key], plans.label(one, watch.key, found)
                made.is_contested = True
                self._tell(
                    f"Your code has overwritten `{name}`, which was set at step {made.step:,}: it was "
                    f"{plans.shown(watch.values)}, and at step {self._control.step:,} it is "
                    f"{plans.shown(one.optimizer.read(watch.key))}. Run `%train set "
                    f"{name}={plans.shown([made.value])}` again, and it will be held against your code.",
                    is_warning=True,
                )

    def _stranger_steps(self, live: object) -> None:
        if not self._has_met_a_stranger:
            self._has_met_a_stranger, rates = True, Optimizer(live).read("lr")
            self._tell(
                f"Another optimizer ({type(live).__name__}{f', lr {plans.shown(rates)}' if rates else ''}) has begun "
                f"to train at step {self._control.step + 1:,}. It has its own settings, and not those that were set. "
                "`%train set` changes them.",
                is_warning=True,
            )

    def _tell(self, text: str, *, is_warning: bool = False) -> None:
        if self._ranks.is_rank_zero:
            self._control.tell(text, is_warning=is_warning)


def _line(changes: Sequence[Change]) -> str:
    return ",".join(map(str, changes))
