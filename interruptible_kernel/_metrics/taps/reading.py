"""The hook that tapped values go through, and what becomes of them."""

from __future__ import annotations

import ast
import dataclasses
import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import TypeVar

from ... import _log
from ..._control.goal import is_validation
from ..._source.functions import find_source
from ..._source.instrumented_functions import function_behind
from ..._source.sites import Scope, dotted
from ..._state.objects.looking import is_a, own_attributes
from ..._tracing.frames import Frame, value_at
from ..._tracing.trace import Trace
from .. import words
from ..collector import MetricCollector, as_metric
from ..labels import bare
from .losses import loss_taps
from .naming import Namer, Setting
from .places import EVALUATES, Tap, Use, taps_in

_Value = TypeVar("_Value")
_PHASE_VARIABLE = re.compile(r"phase|split|mode|stage|prefix|\w*name|tag|desc")
_MOST_ITEMS = 40  # a larger dict holds data, and not figures
_MEANS = ("avg", "average", "mean", "global_avg")


class TapReader:
    """The trace's `Taps`. Belongs to the training thread."""

    def __init__(self, trace: Trace, collector: MetricCollector) -> None:
        self._trace, self._collector, self._namer = trace, collector, Namer(trace, collector)
        self._settings: dict[tuple[object, ...], tuple[Setting, dict[str, str]] | None] = {}  # with its names
        self._owners: dict[str, tuple[object, ...]] = {}
        self._phase_variables: dict[Scope, list[str]] = {}
        self._functions: dict[CodeType, bool] = {}
        self._divisor, self._label = 1.0, ""

    def places(self, scope: Scope) -> Mapping[ast.AST, object]:
        if scope.is_library:
            return {}
        return taps_in(scope, self._collector.asked_for) | {tap.node: tap for tap in loss_taps(scope)}

    def stays_in_a_plain_loop(self, tap: Tap) -> bool:
        """A loop over the figures' names runs no model, and would otherwise have no hooks."""
        return tap.use is Use.NAMES or tap.named_by is not None

    def is_worth_entering(self, callee: object) -> bool:
        function = function_behind(callee)
        if function and function.__code__ not in self._functions:
            self._functions[function.__code__] = self._shows_figures(function.__code__)
        return function is not None and self._functions[function.__code__]

    def see(self, tap: Tap, value: _Value) -> _Value:
        if tap.is_off or self._trace.replay or self._trace.unwinding:
            return value
        try:
            if tap.use is Use.DIVIDES:
                self._divisor = float(value) if type(value) in (int, float) else 1.0  # type: ignore[arg-type]
            elif tap.use is Use.NAMES:
                self._label = str(value) if type(value) is str else ""
            elif tap.use is Use.TRAINS:
                self._note_the_loss(tap, value)
            else:
                self._read(tap, value)
        except Exception:
            tap.is_off = True
            _log.ignored("reading a figure, which is only shown")
        return value

    def _shows_figures(self, code: CodeType) -> bool:
        if not (source := find_source(code)):
            return False
        taps = taps_in(Scope(code.co_name, source.node.body, source.module), self._collector.asked_for).values()
        is_an_evaluation = bool(words.phase_of(code.co_name) and EVALUATES.search(code.co_name))
        return any((tap.use is Use.SHOWS and not tap.named_by) or is_an_evaluation for tap in taps)

    def _note_the_loss(self, tap: Tap, value: object) -> None:
        divisor, self._divisor = self._divisor, 1.0
        is_in_the_loop = self._trace.frame is self._trace.step_frame
        if (is_in_the_loop or self._trace.wants_loss) and (loss := as_metric(value)) is not None:
            losses = self._collector.losses if is_in_the_loop else self._collector.inner_losses
            losses[tap.labels[0] or "loss"] = loss if divisor == 1 else loss * divisor

    def _read(self, tap: Tap, value: object) -> None:
        frame = self._trace.frame
        phase = self._phase_in(frame)
        key = (tap, phase, *[one.site for one in frame.stack()[:-1]])
        if key not in self._settings:
            setting = self._namer.setting_of(tap, phase)
            self._settings[key] = (setting, {}) if setting else None
        known, is_of_use = self._settings[key], False
        labels = (self._label,) if tap.named_by else tap.labels
        for label, item in _figures_in(tap, labels, value, frame, self._collector.asked_for) if known else ():
            assert known
            setting, names = known
            if label not in names:
                names[label] = self._choose_a_name(setting, label, key)
            if names[label]:
                is_of_use = True
                self._add(setting, names[label], item)
        # Where a tap is always reached in the same way, its first value settles that.
        is_settled = tap.site.in_loop and not phase and (not known or known[1] or tap.use is Use.HOLDS)
        is_settled = is_settled and not (tap.named_by and known)  # the next name may be of use
        tap.is_off = bool(is_settled) and not is_of_use and (not frame.caller or frame is self._trace.step_frame)
        if tap.named_by:
            tap.named_by.is_off = tap.is_off

    def _choose_a_name(self, setting: Setting, label: str, key: tuple[object, ...]) -> str:
        collector, tap = self._collector, setting.tap
        name = self._namer.name_of(setting, label)
        if setting.suffix == "" and (name or label not in collector.own_names):
            as_written = [name, label.rpartition(" ")[2], dotted(bare(tap.node)) * (tap.use is Use.SHOWS)]
            is_the_one = not setting.is_of_training and not name.startswith("train_")
            asked = [one for one in as_written[: 3 if is_the_one else 1] if one in collector.asked_for]
            name = next((one for one in asked if one not in collector.own_names), name)
        if not name or name in collector.own_names or collector.is_left_out(name, tap.labels[0]):
            return ""
        if name not in collector.asked_for and self._has_another_name(name, tap):
            return ""
        return name if self._owners.setdefault(name, key) == key else ""

    def _has_another_name(self, name: str, tap: Tap) -> bool:
        """As `val_acc` has in the variable `valid_acc`, or a call's result has from the function's own message."""
        phase, stem = words.phase_of(name), words.stem_of(name)
        if phase in ("", "train"):
            return False
        if phase == "eval" and any(
            tap.site in key[2:] and is_validation(one) and words.stem_of(one) == stem
            for one, key in self._owners.items()
        ):
            return True
        return any((words.phase_of(one), words.stem_of(one)) == (phase, stem) for one in self._collector.whole_names)

    def _add(self, setting: Setting, name: str, item: object) -> None:
        trace, collector = self._trace, self._collector
        is_a_count = type(item) in (int, bool) and setting.tap.use is not Use.APPENDS
        if is_a_count or (metric := as_metric(item)) is None:
            return
        step = trace.step if trace.step and trace.step.is_inside else None
        is_at_the_top = step is not None and setting.trains_later
        has_trained = step is not None and trace.backwards != step.pass_backwards
        is_current = setting.is_current and not (is_at_the_top and (has_trained or setting.is_running))
        if setting.is_running or (step and not is_at_the_top):
            collector.hold(name, metric, is_current=is_current, until_the_pass_ends=setting.is_running and bool(step))
        else:
            collector.add_found(trace.control.step + bool(step), name, metric, is_current=is_current)

    def _phase_in(self, frame: Frame) -> str:
        scope = frame.scope
        if scope not in self._phase_variables:
            targets = [getattr(site.node, "target", site.node) for site in scope.sites if site.is_loop]
            names = [name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)]
            names += re.findall(r"\w+", scope.signature)
            self._phase_variables[scope] = list(filter(_PHASE_VARIABLE.fullmatch, dict.fromkeys(names)))
        if not (names := self._phase_variables[scope]):
            return ""
        variables = frame.visible()
        open_targets = " ".join([scope.signature, *(loop.site.text.partition(" in ")[0] for loop in frame.loops)])
        texts = (variables.get(name) for name in names if name in open_targets)
        return words.only(words.phase_of(text) for text in texts if type(text) is str and not words.stem_of(text))


def _figures_in(
    tap: Tap, labels: tuple[str, ...], value: object, frame: Frame, asked_for: frozenset[str]
) -> Iterator[tuple[str, object]]:
    """Each with all that is known of its name."""
    if tap.use is Use.UPDATES:
        value = value_at(tap.labels[0], frame.visible())
    values = value if len(labels) > 1 and type(value) is tuple else [value] * (len(labels) == 1)
    for label, one in zip(labels, values, strict=False):
        if (items := _items_of(one)) is not None:
            yield from _named(label, items, asked_for, 2)
        elif tap.use is not Use.HOLDS and (tap.is_minor or words.measure_of(label) or label in asked_for):
            yield label, _mean_of(one) if tap.use is Use.UPDATES or tap.use is Use.RETURNS else one


def _named(
    holder: str, items: dict[object, object], asked_for: frozenset[str], depth: int
) -> Iterator[tuple[str, object]]:
    for key, item in items.items():
        if type(key) is not str:
            continue
        phase = "" if words.phase_of(key) else words.phase_of(holder)
        measure = "" if words.measure_of(key) or words.stem_of(key) else words.measure_of(holder)
        label = " ".join(filter(None, [phase, measure, key]))
        if depth > 1 and (inner := _items_of(item)) is not None:
            yield from _named(label, inner, asked_for, depth - 1)
        elif words.measure_of(label) or any(name.endswith(key) or name == holder for name in asked_for):
            yield label, _mean_of(item)


def _items_of(value: object) -> dict[object, object] | None:
    """Without running any of the user's code."""
    if is_a(value, dict):
        return dict(dict.items(value)) if dict.__len__(value) <= _MOST_ITEMS else {}
    if is_a(value, tuple) and type(fields := getattr(type(value), "_fields", None)) is tuple:
        return dict(zip(fields, tuple.__iter__(value), strict=False))
    return dict(own_attributes(value)) if dataclasses.is_dataclass(type(value)) else None


def _mean_of(value: object) -> object:
    """Of a meter. Anything else is given back."""
    own = own_attributes(value)
    total, count = own.get("sum", own.get("total")), own.get("count")
    mean = total / count if type(total) is float and type(count) in (int, float) and count else value
    return next((own[name] for name in _MEANS if name in own), mean)
