"""Names the settings that the user has changed and a resume does not use, each with the `--set` that would apply it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ... import _text
from ..._control.changes import Change, Value
from ..._state.graph.report import Difference, ResumeReport
from ..._state.tuning_record import OptimizerRecord
from ..._state.walk import variable_of
from . import given, plans
from .access import as_value
from .holding import in_use
from .reach import Reached

_HINTS = {
    "lr": r"(^|[^a-z])lr|lr($|[^a-z])|learn|rate$",
    "weight_decay": r"(^|[^a-z])(wd|l2)|decay",
    "momentum": r"mom",
    "betas": r"beta",
}


@dataclass(frozen=True)
class Unused:
    """An optimizer's setting for which the checkpoint has another value than the user."""

    optimizer: str
    key: str
    mark: str  # tells this edit from a later one
    text: str
    advice: str


class Comparison:
    """For one resume. `yours` is how the optimizers were made this time, read before the checkpoint overwrote them."""

    def __init__(
        self,
        found: Sequence[Reached],
        records: Mapping[str, OptimizerRecord],
        yours: Mapping[str, OptimizerRecord],
        report: ResumeReport,
    ) -> None:
        self.explained: set[str] = set()  # the variables found to stand for a setting
        self._found, self._records, self._yours, self._report = found, records, yours, report

    def of_optimizers(self, inherited: Collection[int]) -> Iterator[Unused]:
        """Takes over the overrides that the report has for parameter groups."""
        for one in self._found:
            record, yours = self._records[one.name], self._yours.get(one.name)
            groups = {id(group): place for place, group in enumerate(one.optimizer.groups())}
            noted = [override for override in self._report.group_overrides if override.group in groups]
            compared = self.pairs(record, yours)
            if id(one.optimizer.get()) in inherited:  # so the report has what was assigned by hand since the run ended
                compared = {key: pair for key, pair in compared.items() if key not in {one.key for one in noted}}
            for key, (before, now) in compared.items():
                if before != now and (unused := self.unused(one, key, before, now)):
                    yield unused
            is_rate_named = "lr" in compared and compared["lr"][0] != compared["lr"][1]
            for key in dict.fromkeys(override.key for override in noted):
                own = [override for override in noted if override.key == key]
                if key in one.optimizer.settings() and key not in compared:
                    now = list(in_use(one.optimizer, key, record.sets.get(key)))
                    for override in own:
                        now[min(groups[override.group], len(now) - 1)] = as_value(override.yours) or 0
                    yield from filter(None, [self.unused(one, key, None, now)])
                elif key not in compared and not (is_rate_named and own[0].is_of("lr")):
                    continue
                self._report.withdraw(own)

    def of_variables(self, differences: Sequence[Difference], feeds: Mapping[str, list[str]]) -> Iterator[Unused]:
        """Those whose old value an optimizer was given, and still has."""
        for path, before, now in differences:
            old, new = as_value(before), as_value(now)
            for one in self._found if old is not None and new is not None else ():
                record = self._records[one.name]
                for key, values in record.given.items():
                    key = "lr" if key == given.rate_key(record.given) else key
                    if old not in values or not self._may_stand_for(path, one, key, feeds):
                        continue
                    self.explained.add(path)
                    yours = [new if value == old and new is not None else value for value in values]
                    start = f"`{path}` is now {_text.clip(repr(now))}, but "
                    if unused := self.unused(one, key, values, yours, start):
                        yield unused

    def _may_stand_for(self, path: str, one: Reached, key: str, feeds: Mapping[str, list[str]]) -> bool:
        made = feeds.get(variable_of(path), ())
        if key not in one.optimizer.settings() or (key in one.writers and not made):
            return False  # the code that writes the setting may well read the variable
        others = {name for other in self._found if other is not one for name in other.names}
        if others & {*made} and not {*one.names} & {*made}:
            return False
        return bool(re.search(_HINTS.get(key, re.escape(key)), re.split(r"[.\[]", path)[-1].strip("']").lower()))

    @staticmethod
    def pairs(record: OptimizerRecord, yours: OptimizerRecord | None) -> dict[str, tuple[list[Value], list[Value]]]:
        """What each setting was given as, then and now, where both are known."""
        if not (yours and yours.is_as_made and record.is_as_made and yours.cls == record.cls):
            return {}
        both = {key: (values, yours.given[key]) for key, values in record.given.items() if key in yours.given}
        if given.PEAK in record.given.keys() | yours.given.keys():
            both.pop("lr", None)
        both = {"lr" if key == given.PEAK else key: pair for key, pair in both.items()}
        return {key: (before, now) for key, (before, now) in both.items() if len(before) == len(now)}

    def unused(
        self, one: Reached, key: str, before: list[Value] | None, yours: list[Value], start: str = ""
    ) -> Unused | None:
        """`before` is what the optimizer was first given, if `yours` is in its place and not for the present step."""
        record, name = self._records[one.name], plans.label(one, key, self._found)
        made = record.sets.get(key)
        present = in_use(one.optimizer, key, made)
        if plans.shown(yours) == plans.shown(present) or (made and made.value == max(yours)):
            return None
        value, remark = max(yours), ""
        is_moved = key == "lr" and (one.schedulers or key in one.writers) and before and present != before
        if is_moved and isinstance(value, int | float):
            value, remark = self._on_the_schedule(one, record, value, before or [])
        elif key == "lr" and one.schedulers and not before:
            remark = ", which is the next step's rate, and rescales the rest of the schedule"
        is_one_value = len(set(yours)) == 1 if key not in plans.IN_RATIO else _are_in_ratio(yours, before or present)
        if is_one_value:
            setting = Change(one.name * (len(self._found) > 1), key, value)
            advice = f"To use yours, resume with `--set {setting}`{remark}"
        else:
            advice = f"`--set` keeps the groups' ratios. To use yours, pause and assign it in `{one.name}.param_groups`"
        first = (
            f" (it began as {plans.shown(before)})" if before and plans.shown(before) != plans.shown(present) else ""
        )
        text = f"{start}`{name}` is {plans.shown(present)}{first} from the checkpoint"
        text += "" if start else f", not your {plans.shown(yours)}"
        return Unused(one.name, key, f"{one.name}.{key}={plans.shown(yours)}", text, advice)

    def _on_the_schedule(
        self, one: Reached, record: OptimizerRecord, rate: float, before: list[Value]
    ) -> tuple[float, str]:
        """A set gives the rate of the next step, and the user's edit that of the schedule's start or peak."""
        made, first = record.sets.get("lr"), max(value for value in before if not isinstance(value, tuple))
        so_far = made.scale if made else 1.0
        if not (first and so_far):
            return rate, ""
        scaled = float(f"{max(plans.reference(one, record)) / so_far * rate / first:.6g}")
        return scaled, ", which is where the schedule would be with yours" * (scaled != rate)


def _are_in_ratio(first: Sequence[Value], second: Sequence[Value]) -> bool:
    def shares(values: Sequence[Value]) -> list[str]:
        numbers = [value for value in values if not isinstance(value, tuple)]
        return [f"{number / max(numbers) if any(numbers) else 1:.6g}" for number in numbers]

    return not any(first) or shares(first) == shares(second)
