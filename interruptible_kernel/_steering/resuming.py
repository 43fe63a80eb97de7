"""The settings' part of a resume: takes over the checkpoint's sets, applies `--set`, and names what is not used."""

from __future__ import annotations

import copy

from msgspec.structs import replace

from .. import _text
from .._checkpoint.schema import Record
from .._control.changes import Value
from .._errors import BadInput, ResumeRefused
from .._source.edits import align
from .._state.graph.report import Difference, ResumeReport
from .._state.objects import kinds
from .._state.objects.kinds import Kind
from .._state.settings import setting as as_setting
from .._state.tuning_record import OptimizerRecord, TuningRecord
from .._state.walk import variable_of
from .._tracing.baseline import Baseline
from .._tracing.trace import Trace
from .optimizers import given, plans, set_up, writers
from .optimizers.reach import Reached
from .optimizers.unused import Comparison, Unused
from .tuning import Tuner


class SetRefused(ResumeRefused):
    """The checkpoint fits, and `--set` does not."""


class SettingsResume:
    """Is made before the cell runs, while the notebook's variables are still the user's own."""

    def __init__(self, tuner: Tuner, trace: Trace, baseline: Baseline, record: Record, report: ResumeReport) -> None:
        self._tuner, self._trace, self._baseline, self._report = tuner, trace, baseline, report
        self._saved = copy.deepcopy(record.tuning or TuningRecord())
        self._outline = record.frames[0].outline
        self._line = tuner.take_line()
        self._new = tuner.new_in(self._line, self._saved.line)
        self._changed = set_up.changed(self._saved.set_up, baseline, trace.registry)
        self._yours: dict[str, OptimizerRecord] = {}
        self._assigned: dict[str, dict[str, list[Value]]] = {}
        tuner.kept = replace(self._saved, optimizers={}, set_up=dict(self._saved.set_up))

    def before_restoring(self) -> None:
        """Raises if `--set` cannot be used."""
        for one in self._tuner.find(with_writers=True):
            self._yours[one.name] = self._as_made(one)
            self._assigned[one.name] = self._assigned_by_an_edit(one)
        try:
            if self._line:
                self._tuner.check(self._new)
        except BadInput as error:
            raise SetRefused(str(error)) from None

    def arrive(self) -> None:
        """With the state restored, and before the verdict."""
        report, found = self._report, self._tuner.find(with_writers=True)
        self._adopt(found)
        self._tuner.watch(found)
        setting = {(one.name, change.key) for one, change in plans.match(self._new, found)} if self._new else set()
        unused, explained = self._unused(found)
        for one in unused:
            self._tuner.unanswered.setdefault((one.optimizer, one.key), []).append(one.mark)
        report.overrides += [
            f"{one.text}. {self._caveat(one, found)}{one.advice}"
            for one in unused
            if (one.optimizer, one.key) not in setting
        ]
        for difference in self._changed:
            if difference.path not in explained:
                self._settle(difference)
            elif not any((one.optimizer, one.key) not in setting for one in unused):
                self._take_up(difference)

    def apply(self) -> None:
        """After the verdict, which is of the state as it was restored."""
        if self._line:
            self._tuner.apply_line(self._line)

    def before_the_end(self) -> None:
        """A run that had finished is about to be restored, perhaps without any of its cell having run."""
        for one in self._tuner.find(with_writers=True) if not self._yours else ():
            if one.optimizer.library != "fastai":  # which is given its settings only as a fit begins
                self._yours[one.name] = self._as_made(one)

    def describe_the_end(self, report: ResumeReport) -> str:
        """A warning of all that differs from the run whose result this is, or nothing."""
        first = self._report
        lines = [str(one) for one in (*self._changed, *first.differences, *report.differences)]
        for name, yours in self._yours.items():
            record = self._saved.optimizers.get(name)
            for key, (before, now) in Comparison.pairs(record, yours).items() if record else ():
                if before != now and f"{name}.{key}={plans.shown(now)}" not in self._saved.answered:
                    lines.append(f"`{key}` of `{name}` was {plans.shown(before)} and is now {plans.shown(now)}")
                first.withdraw([one for one in first.group_overrides if one.is_of(key)])
                report.withdraw([one for one in report.group_overrides if one.is_of(key)])
        named = tuple(f"`{one.path}` " for one in self._changed)
        others = [*first.overrides, *report.overrides, *first.changed_objects()]
        lines += [text.partition(". To ")[0] for text in others if not text.startswith(named)]
        lines += [*align(self._outline, self._trace.frame.stack()[0].scope).notes, *first.edits, *report.edits]
        text = ""
        if lines:
            text = f"These differ from the run that had finished, and were not used:{_text.bullets(lines, 30)}\n"
        if self._new:
            text += f"`--set {','.join(map(str, self._new))}` was not used, since the run has no steps left.\n"
        flag = "--from" if self._trace.control.options.source else "--resume"
        return text and f"{text}The result is that of the earlier run. To train afresh, drop `{flag}`."

    def _caveat(self, edit: Unused, found: list[Reached]) -> str:
        """A hand-written schedule may work the setting out from the edited variable."""
        read = self._baseline.names | self._baseline.globals
        is_read = any(variable_of(one.path) in read for one in (*self._changed, *self._report.differences))
        owners = (one for one in found if one.name == edit.optimizer)
        if is_read and any(plans.writer_of(one, edit.key, self._tuner.record_of(one)) for one in owners):
            return "Your code also assigns it; if that works it out from your new value, there is nothing to do. "
        return ""

    def _settle(self, difference: Difference) -> None:
        """An edit to the set-up is in use, unless all that was made from it has outlived the last run."""
        name, baseline, namespace = variable_of(difference.path), self._baseline, self._trace.registry.namespace
        made = [one for one in self._saved.feeds.get(name, ()) if kinds.kind_of(namespace.get(one)) is not Kind.SCALAR]
        is_as_it_was = made and all(id(kinds.unwrapped(namespace.get(one))) in baseline.inherited for one in made)
        if is_as_it_was and name not in baseline.names | baseline.globals:
            self._report.notes.append(
                f"{difference}, which is not used: {_text.names(made, 3)} came from the old value. To use it, run the "
                "set-up again."
            )
        else:
            self._take_up(difference)

    def _take_up(self, difference: Difference) -> None:
        path = difference.path
        self._tuner.kept.set_up[path] = set_up.stored(path, as_setting(difference.now), self._baseline)

    def _as_made(self, one: Reached) -> OptimizerRecord:
        return given.read_on_the_way_back(one, self._trace, is_same_kernel=bool(self._baseline.inherited))

    def _assigned_by_an_edit(self, one: Reached) -> dict[str, list[Value]]:
        """By a line before the loop that is new or edited, and has just run."""
        keys: set[str] = set()
        for frame in self._trace.frame.stack():
            lines = [entry.site for entry in frame.entries if entry.editable]
            before = [site.node for site in lines if not any(loop.site.holds(site) for loop in frame.loops)]
            keys |= writers.assigned(before, one.optimizer, frame.visible()) if before else set()
        return {key: one.optimizer.read(key) for key in keys & {*one.optimizer.settings()}}

    def _adopt(self, found: list[Reached]) -> None:
        left = dict(self._saved.optimizers)
        for one in found:
            name = next((name for name in one.names if name in left), None)
            if name is None and len(found) == len(left) == 1:  # the user has renamed it
                name = next(iter(left))
            if name is not None and left[name].cls == one.optimizer.cls.__name__:
                self._tuner.adopt(one, left.pop(name))
        for name, record in left.items():
            self._report.reasons += [
                f"`{key}` was set on `{name}`, which is no longer in reach under that name. Set it again"
                for key, made in record.sets.items()
                if made.is_held
            ]

    def _unused(self, found: list[Reached]) -> tuple[list[Unused], set[str]]:
        """Also the variables that stand for a setting of an optimizer."""
        records = {one.name: self._tuner.record_of(one) for one in found}
        known = {name: yours for name, yours in self._yours.items() if self._saved.optimizers}
        comparison = Comparison(found, records, known, self._report)
        own = list(comparison.of_optimizers(self._baseline.inherited))
        for one in found:
            assigned = self._assigned.get(one.name, {}).items()
            own += filter(None, [comparison.unused(one, key, None, values) for key, values in assigned])
        differences = list({one.path: one for one in (*self._changed, *self._report.differences)}.values())
        others = list(comparison.of_variables(differences, self._saved.feeds))
        unused: dict[tuple[str, str], Unused] = {}  # one edit may show in several ways
        for edit in own + others:
            if edit.mark not in self._saved.answered:
                unused.setdefault((edit.optimizer, edit.key), edit)
        return list(unused.values()), comparison.explained
