"""Works out, once for each way in which a tap is reached, what its figure is called and which weights it is of."""

from __future__ import annotations

import ast
import builtins
import re
from dataclasses import dataclass

import torch

from ..._source.effects import Effects
from ..._source.sites import Scope, Site, dotted, last_name, walk_scope
from ..._state.objects import kinds
from ..._state.objects.looking import is_a
from ..._tracing.frames import Frame, Loop, Role, value_at
from ..._tracing.trace import Trace
from .. import words
from ..collector import MetricCollector
from ..labels import bare
from .origins import Origin, origin_of, phases_in
from .places import Tap, Use

_SWAPS_WEIGHTS = re.compile(r"load_state_dict|restore|swap|copy_to|copy_\(|apply_shadow|average_parameters")
_SUMS_UP = re.compile(r"item|mean|average|exp|sqrt|append|format|info|write|set_\w+|log\w*")
_TRAINING_LOOPS = (Role.OUTER, Role.STEP)


@dataclass(frozen=True)
class Setting:
    """The circumstances of a tap."""

    tap: Tap
    origin: Origin
    phase: str  # unless the label has one
    evaluates: bool  # gradients are off for it
    overrules: bool  # the label too
    suffix: str  # which tells apart two calls of one function
    kept: frozenset[str]  # the measures that a caller charts by itself
    is_of_training: bool
    is_current: bool  # it is of the weights as they are
    is_running: bool  # only its last value counts
    trains_later: bool  # the open step does


class Namer:
    """Belongs to the training thread."""

    def __init__(self, trace: Trace, collector: MetricCollector) -> None:
        self._trace, self._collector = trace, collector
        self._effects: dict[Scope, dict[Site, Effects]] = {}

    def setting_of(self, tap: Tap, phase: str) -> Setting | None:
        """None where its values are no curve. `phase` is that of a variable, as in `for phase in ["train", "val"]`."""
        trace, frame = self._trace, self._trace.frame
        stack = frame.stack()
        loops = [loop for one in stack for loop in one.loops]
        if not any(loop.role in _TRAINING_LOOPS for loop in loops):
            return None
        for one in stack:
            self._collector.recorded_by(one)  # so that it knows the names that are taken
        others = [loop for loop in loops if not _is_once_for_each(loop, phase)]
        if tap.named_by:  # the loop over the names gives each of them once
            over_names = next(one for one in tap.site.ancestors() if one.is_loop)
            others = [loop for loop in others if loop.site is not over_names]
        loop = next((one for one in reversed(frame.loops) if one.role in _TRAINING_LOOPS), None)
        is_running = bool(others) or tap.use is Use.UPDATES
        training = [] if loop in others else self._training_in(frame)
        origin = origin_of(tap.node, tap.site, frame.scope, loop.site if loop else None, training, self._fixed(frame))
        if origin.is_left_over or (is_running and not _is_a_running_figure(tap, origin, others, frame)):
            return None
        is_a_plain_list = tap.use is Use.APPENDS and not (tap.heading or tap.is_minor)
        if is_a_plain_list and (loop or not frame.caller) and loops[-1].role is Role.OUTER:
            return None  # the collector reads those lists
        effects = self._effects_in(frame)
        behind = {one for site in origin.sites for one in (site, *site.ancestors()) if one in effects}
        evaluates = not torch.is_grad_enabled() or any(effects[one].evaluates for one in behind)
        if loop or not frame.caller:
            is_only_passed_on = all(_only_sums_up(site) for site in origin.sites)
        else:
            is_only_passed_on = trace.journal.work == frame.work and not any(
                effects[one].loops or effects[one].evaluates for one in origin.sites if one in effects
            )
            # An agent runs its model inside a method, which a step does not follow.
            if words.phase_of(frame.scope.name) not in ("", "train"):
                is_only_passed_on &= all(_only_sums_up(one) or not one.in_loop for one in origin.sites)
        if is_only_passed_on and tap.use is not Use.SHOWS and not loop:
            return None
        callers = [one for one in stack[:-1] if one.site] if not loop else []
        callers = callers[max((n for n, one in enumerate(callers) if _has_a_training_loop(one)), default=0) :]
        called_with = next(filter(None, (_phase_of_call(one.site) for one in reversed(callers) if one.site)), "")
        is_called_to_evaluate = (phase or called_with) not in ("", "train") and _has_only_evaluated(trace, frame)
        is_evaluating = is_called_to_evaluate or phase not in ("", "train")
        has_trained = origin.has_training_since and not is_called_to_evaluate
        is_of_training = (has_trained or is_only_passed_on) and not is_evaluating
        named = next(filter(None, (words.phase_of(one.scope.name) for one in reversed(stack[-len(callers) :]))), "")
        # A figure that is passed on at once is compared with the weights again as they are saved.
        is_held = is_running or trace.step is not None
        may_have_swapped = _may_swap(frame, None if is_held else tap.site) or (is_held and any(map(_may_swap, callers)))
        if is_of_training:
            found = phase or origin.phase or "train"
        else:
            guessed = tap.heading if tap.heading != "train" else ""
            found = phase or called_with or origin.phase or guessed or named * (bool(callers) and named != "train")
        return Setting(
            tap,
            origin,
            found,
            evaluates=evaluates,
            overrules=bool(phase) or (called_with == "train" and not is_of_training and not _names_both(frame)),
            suffix="".join(_suffix_of(one) for one in callers),
            kept=frozenset(measure for one in callers for measure in self._kept_by(one)),
            is_of_training=is_of_training,
            is_current=not (has_trained or is_only_passed_on or may_have_swapped),
            is_running=is_running,
            trains_later=self._trains_later(stack),
        )

    def name_of(self, setting: Setting, label: str) -> str:
        """Nothing for a figure that has a curve already."""
        tap, collector = setting.tap, self._collector
        variable = dotted(bare(tap.node)) if tap.use is Use.SHOWS else ""
        phase = words.phase_of(label) or words.phase_of(variable)
        phase = setting.phase if setting.overrules or not phase else phase
        measure, stem = words.measure_of(label), words.stem_of(label)
        if tap.is_minor:
            return label + setting.suffix if variable not in collector.own_names else ""
        if measure in setting.kept or not stem:
            return ""
        is_reused = label == "loss" and phase not in ("", "train")
        if tap.use is Use.ASSIGNS and label in collector.names_of_open_loops(self._trace.frame) and not is_reused:
            return ""
        if phase in ("", "train") and variable in collector.own_names and not setting.evaluates:
            return ""
        if measure in ("reward", "return") and words.measure_of(variable) and phase in ("", "train"):
            return variable  # there is no training phase to tell it from
        if phase in ("", "train") and setting.is_of_training:
            charted = setting.origin.names & collector.step_names
            is_fed = tap.use is Use.UPDATES and not tap.site.reads.isdisjoint(charted)
            if stem == "loss" or is_fed or any(_is_alike(label, name) for name in charted):
                return ""  # a mean of the curve that each step adds to
        if not phase and (stem in collector.step_names or stem == "loss"):
            return f"eval_{stem}{setting.suffix}" * setting.evaluates
        return f"{phase}_{stem}".lstrip("_") + setting.suffix

    def _effects_in(self, frame: Frame) -> dict[Site, Effects]:
        scope = frame.scope
        if scope not in self._effects:
            names, read = frame.visible(), self._trace.roles.reader.of_code
            sites = (site for site in scope.sites if site.kind != "FunctionDef")
            self._effects[scope] = {site: read(site.header, names, scope.module) for site in sites}
        return self._effects[scope]

    def _training_in(self, frame: Frame) -> list[Site]:
        return [site for site, one in self._effects_in(frame).items() if one.trains or one.update or one.may_train]

    def _fixed(self, frame: Frame) -> set[str]:
        variables = frame.visible()
        names = {name for site in frame.scope.sites for name in site.acts_on}
        values = ((name, value_at(name, variables)) for name in names)
        return {name for name, one in values if is_a(one, torch.nn.Module) or kinds.is_optimizer_or_scheduler(one)}

    def _kept_by(self, caller: Frame) -> set[str]:
        assert caller.site
        charted = caller.site.binds & self._collector.names_of_open_loops(caller)
        return set(map(words.measure_of, charted)) - {""}

    def _trains_later(self, stack: list[Frame]) -> bool:
        step, inside = self._trace.step, self._trace.step_frame
        for frame in stack[stack.index(inside) :] if step and inside in stack else []:
            last = step.site.last if step and frame is inside else len(frame.scope.sites)
            if frame.site and any(frame.site.index < one.index <= last for one in self._training_in(frame)):
                return True
        return False


def _is_once_for_each(loop: Loop, phase: str) -> bool:
    """Step, epoch or phase; as opposed to each batch of an evaluation, or each class."""
    if loop.role is Role.STEP:
        return not (loop.may_evaluate and phase not in ("", "train"))
    return loop.role is Role.OUTER or (bool(phase) and _is_over_phases(loop.site))


def _is_over_phases(site: Site) -> bool:
    return len(set(phases_in(site.header)) - {""}) > 1


def _is_a_running_figure(tap: Tap, origin: Origin, others: list[Loop], frame: Frame) -> bool:
    """A mean so far, which is complete after the last batch."""
    if len(others) > 1 or (others and others[0] not in frame.loops) or tap.site.is_conditional:
        return False
    return tap.use is Use.UPDATES or (tap.use is Use.SHOWS and origin.is_a_sum)


def _has_only_evaluated(trace: Trace, frame: Frame) -> bool:
    """For a function that trains in some calls only."""
    entry = frame.caller and frame.caller.entry
    return bool(entry and entry.steps == trace.journal.steps and trace.step is None)


def _has_a_training_loop(frame: Frame) -> bool:
    return any(loop.role in _TRAINING_LOOPS for loop in frame.loops)


def _calls_in(site: Site) -> list[ast.Call]:
    return [node for node in walk_scope(site.header) if isinstance(node, ast.Call)]


def _only_sums_up(site: Site) -> bool:
    """As opposed to running a model."""
    names = {last_name(call.func) for call in _calls_in(site)}
    return all(name in vars(builtins) or _SUMS_UP.fullmatch(name) for name in names)


def _phase_of_call(site: Site) -> str:
    """By the data that it passes, or else by what it assigns."""
    passed = words.only(phases_in(part for call in _calls_in(site) for part in (*call.args, *call.keywords)))
    return passed or words.only(map(words.phase_of, site.binds))


def _suffix_of(caller: Frame) -> str:
    site = caller.site
    assert site
    callees, top = (
        {last_name(call.func) for call in _calls_in(site)},
        caller.loops[-1].site.index if caller.loops else -1,
    )
    alike = [
        one
        for one in caller.scope.sites[top + 1 : site.index]
        if callees == {last_name(call.func) for call in _calls_in(one)}
        and _phase_of_call(one) == _phase_of_call(site)
        and not (one.parent is site.parent and one.arm != site.arm)
    ]
    return f" ({len(alike) + 1})" * bool(alike)


def _names_both(frame: Frame) -> bool:
    """Whether the function itself tells the training data's figures from others."""
    return any(words.phase_of(word) == "train" for site in frame.scope.sites for word in site.binds)


def _may_swap(frame: Frame, before: Site | None = None) -> bool:
    """Whether its training loop, or else the function, puts other weights into a model."""
    loop = next((one.site for one in reversed(frame.loops) if one.role in _TRAINING_LOOPS), None)
    sites = frame.scope.sites[
        loop.index + 1 if loop else 0 : before.index if before else loop.last + 1 if loop else None
    ]
    return any(_SWAPS_WEIGHTS.search(one.text) for one in sites if one.kind in ("Expr", "With"))


def _is_alike(one: str, other: str) -> bool:
    return words.measure_of(one) == words.measure_of(other) or (words.is_a_loss(one) and words.is_a_loss(other))
