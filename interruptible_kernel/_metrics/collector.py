"""Finds the metrics worth charting among a loop's variables, and reads them as its passes end."""

from __future__ import annotations

import ast
import functools
import numbers
import re
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from .. import _log
from .._errors import TrainingError
from .._source.sites import Site, dotted
from .._state.object_registry import ObjectRegistry
from .._state.objects.kinds import is_optimizer_or_scheduler
from .._state.objects.looking import is_a, own_attributes
from .._tracing.frames import UNBOUND, Frame, Loop, Role, value_at
from . import words
from .history import MetricHistory
from .loop_names import LoopNames, names_in
from .sent_curves import SentName, is_a_counter
from .stale import StaleValues

_HISTORY = re.compile(r"hist|log|metric|stat|result|record", re.I)
_is_a_history = functools.lru_cache(maxsize=1024)(_HISTORY.search)


def as_metric(value: Any) -> Any:
    """A float, a tensor to fetch later from its device, or None. Never anything that holds a graph."""
    cls = type(value)
    if cls is float:
        return value
    if cls is torch.Tensor or issubclass(cls, torch.Tensor):
        if value.is_cpu and not value.ndim and type(number := value.item()) is float:
            return number
        if value.numel() != 1 or value.is_complex() or value.is_meta:
            return None
        if value.is_cpu:
            return float(value.item())
        with _log.ignoring(RuntimeError, "copying a metric on a device, whose failure the user's next line meets too"):
            return value.detach().as_subclass(torch.Tensor).reshape(()).to(torch.float32, copy=True)
        return None
    try:
        is_number = issubclass(cls, numbers.Real) or (
            hasattr(cls, "item") and hasattr(cls, "shape") and value.shape == ()
        )
        return float(value) if is_number and not issubclass(cls, str) else None
    except (TypeError, ValueError, OverflowError):  # such as a date, or an integer of 400 digits
        return None


class MetricCollector:
    """Belongs to the training thread, and only appends to the history's queue."""

    def __init__(self, metrics: MetricHistory, registry: ObjectRegistry, chosen: tuple[str, ...], also: str) -> None:
        """`also` is a figure to record whatever its name."""
        self.unseen = set(chosen)
        # Is told of each figure, and of whether it is one of each step; but of those only if it `wants` them.
        self.observer: Callable[[str, Any, bool | None], None] | None = None
        self.wants: Callable[[str], bool] = lambda name: False
        # Is told of a figure that a tap has found, and of whether that is of the weights as they are. It answers
        # whether `--best` goes by it.
        self.finder: Callable[[str, Any, bool], bool] | None = None
        self.asked_for = frozenset({*chosen, also} - {""})
        self.step_names: set[str] = set()  # of the variables that are read after a step
        self.own_names: set[str] = set()  # of all that are read, and of the lists
        self.losses: dict[str, object] = {}  # as the open step trained on them, where a variable would not tell
        self.inner_losses: dict[str, object] = {}  # likewise, from the functions that it has called
        self._held: dict[str, tuple[object, bool]] = {}
        self._held_longer: dict[str, tuple[object, bool]] = {}
        self._unnamed = ""  # "loss", once the training loss has been given that name
        self._loss_variables: set[str] = set()
        self._loss_names: Collection[str] = ()
        self._redundant, self._stale = metrics.redundant, StaleValues(registry.namespace, metrics)
        self._redundant.wanted |= self.asked_for
        self._also, self._add_each_step = also, metrics.queue.append
        self.logged: set[str] = set()  # by ik.log, which outranks a variable of the same name
        self.rate_factors: Mapping[int, float] = {}  # what each step multiplies an optimizer's own rate by
        self._queue, self._registry, self._chosen = metrics.queue, registry, chosen
        self._loop: Loop | None = None
        self._each_step: list[str] = []
        self._sometimes: list[str] = []
        self._latest: dict[str, object] = {}
        self._lengths: dict[str, int] = {}
        self._optimizer: weakref.ref[Any] | None = None
        self._optimizer_name = ""
        self._rate: object = None
        self._appends: dict[Site, list[ast.expr]] = {}
        self._names: dict[Site, LoopNames] = {}

    def ignore_stale(self, frame: Frame) -> None:
        """Before the first step. Such a variable is charted once the loop has assigned it."""
        for name, value in self._stale.find(frame):
            self._latest[name] = _identity(value)

    def after_step(self, frame: Frame, loop: Loop, step: int, unnamed_loss: object) -> bool:
        """Record the step's metrics. Return whether the loss has to be caught at `backward()`."""
        if loop is not self._loop:
            self._begin(frame, loop)
        variables, add = frame.variables() if frame.caller else self._registry.namespace, self._add_each_step
        has_loss, losses = False, self.losses
        for name in self._each_step:
            if name in self.logged:
                has_loss |= name in self._loss_names
                continue
            value = variables[name] if name in variables else value_at(name, frame.visible())
            metric = losses.pop(name) if losses and name in losses and not self._chosen else as_metric(value)
            if metric is not None:
                add((step, name, metric))
                has_loss |= name in self._loss_names
        for name in self._sometimes:
            if name in losses and not (self._chosen or name in self.logged):
                self._record((step, name, losses.pop(name)), False)
                self._latest[name] = _identity(value_at(name, frame.visible()))
            else:
                self._add_if_new(step, name, variables[name] if name in variables else value_at(name, frame.visible()))
            has_loss |= name in self._loss_names and name in self._latest
        if self._held:
            self.flush(step)
        if self._chosen:
            return False
        if not has_loss or losses or self.inner_losses:
            self._add_losses(step, None if has_loss else unnamed_loss)
        if self._optimizer and (optimizer := self._optimizer()) is not None:
            rate = optimizer.param_groups[0].get("lr")
            if self.rate_factors and rate is not None:
                rate = rate * self.rate_factors.get(id(optimizer.param_groups), 1.0)
            # Only as it changes, and now and then for the chart; the table fills the gaps.
            if type(rate) is not float or rate != self._rate or not step % 64:
                rate = as_metric(rate)
                self._rate = rate if type(rate) is float else None
                if rate is not None and "lr" not in self.logged:
                    add((step, "lr", rate))
        return not has_loss

    def after_pass(self, frame: Frame, loop: Loop, step: int) -> None:
        variables = frame.visible()
        always, sometimes, *_ = self._names_in(frame, loop)
        # In `for phase in ["train", "val"]`, one variable holds the figures of both.
        phase = value_at(dotted(getattr(loop.site.node, "target", loop.site.node)), variables)
        phase = words.phase_of(phase) if type(phase) is str and not words.stem_of(phase) else ""
        for name in (name for name in always + sometimes if name not in self._each_step and name != self._unnamed):
            value = value_at(name, variables)
            if phase == "train":
                self._add_if_new(step, name if "train" in name else f"train_{name}", value)
                continue
            if phase and not (self._chosen or words.phase_of(name) or name == self._also):
                self._add_if_new(step, f"{phase}_{name}", value)
            self._add_if_new(step, name, value)
        if not self._chosen or self._also:
            self._read_histories(frame, loop, variables, step, always + sometimes)
        if self._held_longer:
            self._held, self._held_longer = self._held_longer | self._held, {}
        if self._held:
            self.flush(step)

    def add_found(self, step: int, name: str, metric: object, *, is_current: bool) -> None:
        """From a tap. Unless it was asked for, the history drops it if it has the same values under another name."""
        if name in self.logged:
            return
        is_the_goal = self.finder is not None and self.finder(name, metric, is_current)
        self._queue.append((step, name if is_the_goal or name in self.asked_for else _sent_name(name), metric))
        self.unseen.discard(name)

    def hold(self, name: str, metric: object, *, is_current: bool, until_the_pass_ends: bool) -> None:
        """Until the step or the evaluation has ended. Only the last value counts."""
        (self._held_longer if until_the_pass_ends else self._held)[name] = metric, is_current

    def flush(self, step: int) -> None:
        held, self._held = self._held, {}
        for name, (metric, is_current) in held.items():
            self.add_found(step, name, metric, is_current=is_current)

    @property
    def whole_names(self) -> set[str]:
        """Those of `own_names` that hold more than what an inner loop has left."""
        return self.own_names - self._redundant.scraps

    def is_left_out(self, name: str, holder: str) -> bool:
        """By `--track`, which may name a dict for all that it holds."""
        if holder in self._chosen:
            self.unseen.discard(holder)
        return bool(self._chosen) and name not in self.asked_for and holder not in self._chosen

    def names_of_open_loops(self, frame: Frame) -> set[str]:
        """The variables of this frame that are charted under their own names."""
        loops = [loop for loop in frame.loops if loop.role in (Role.STEP, Role.OUTER)]
        known = [self._names_in(frame, loop) for loop in loops]
        names = {name for one in known for name in one.always + one.sometimes if name not in one.scraps}
        return names if any(loop.role is Role.STEP for loop in loops) else names - {*self._each_step, self._unnamed}

    def recorded_by(self, frame: Frame) -> set[str]:
        """With the names that its loops log, or append to."""
        loops = [loop for loop in frame.loops if loop.role in (Role.STEP, Role.OUTER)]
        return self.names_of_open_loops(frame).union(*(self._names_in(frame, loop).recorded for loop in loops))

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        """A framework's own."""
        if self.rate_factors and (rate := as_metric(metrics.get("lr"))) is not None:
            metrics = {**metrics, "lr": rate * next(iter(self.rate_factors.values()))}
        for name, value in metrics.items():
            if (
                (not self._chosen or name in self._chosen or name == self._also)
                and name not in self.logged
                and (metric := as_metric(value)) is not None
            ):
                self._record((step, name, metric), None)
                self.unseen.discard(name)

    def log(self, step: int, values: Mapping[str, object]) -> None:
        """From `ik.log`."""
        for name, value in values.items():
            if (metric := as_metric(value)) is None:
                raise TrainingError(f"ik.log() takes single numbers, and {name!r} is a {type(value).__name__}.")
            self._record((step, name, metric), None)
            self.logged.add(name)
            self._redundant.wanted.add(name)
            self.unseen.discard(name)

    def add_sent(self, step: int, values: Mapping[str, object]) -> None:
        """What the loop has sent to a tracker. The history drops what it has under another name."""
        for name, value in values.items():
            is_wanted = name in self._chosen if self._chosen else not is_a_counter(name)
            if is_wanted and type(value) is not bool and (metric := as_metric(value)) is not None:
                self._queue.append((step, _sent_name(name), metric))
                self.unseen.discard(name)

    def release(self) -> None:
        self._loop = self._optimizer = self.observer = self.finder = None
        self._latest, self.wants = {}, lambda name: False

    def _record(self, row: tuple[int, str, object], is_each_step: bool | None = True) -> None:
        if self.observer:
            self.observer(row[1], row[2], is_each_step)
        self._queue.append(row)

    def _begin(self, frame: Frame, loop: Loop) -> None:
        is_known = self._loop is not None and self._loop.site is loop.site
        self._loop = loop
        self._each_step, self._sometimes, self._loss_names, *_ = self._names_in(frame, loop)
        self._add_each_step = self._record if any(map(self.wants, [*self._each_step, "loss"])) else self._queue.append
        variables = frame.visible()
        if self.unseen:
            self.unseen -= {name for name in self._chosen if value_at(name, variables) is not UNBOUND}
        optimizer = self._optimizer and self._optimizer()
        if is_known and optimizer is not None and variables.get(self._optimizer_name) is optimizer:
            return
        read = {name: variables[name] for name in sorted(loop.site.all_reads) if name in variables}
        names = [name for name, value in read.items() if is_a(value, torch.optim.Optimizer)]
        found, self._optimizer_name = [read[name] for name in names], names[0] if names else ""
        if not found and not is_known:
            found = [
                value
                for value, _, _, _ in self._registry.reachable(read)
                if is_optimizer_or_scheduler(value) and hasattr(value, "param_groups")
            ]
        self._optimizer = weakref.ref(found[0]) if found else self._optimizer

    def _names_in(self, frame: Frame, loop: Loop) -> LoopNames:
        if loop.site not in self._names:
            found = self._names[loop.site] = names_in(frame.scope, loop, self._chosen, self._also)
            self._redundant.scraps |= found.scraps
            variables, bound = frame.visible(), loop.site.all_binds
            names = (n for n in found.always + found.sometimes if n in bound or value_at(n, variables) is not UNBOUND)
            self.own_names.update(names, found.recorded)
            self.step_names.update({*found.always, *found.sometimes} - found.scraps if loop.role is Role.STEP else ())
        return self._names[loop.site]

    def _add_losses(self, step: int, unnamed: object) -> None:
        """Those that no variable has shown. `loss` is the last that the step trained on."""
        losses = self.losses
        if self.inner_losses:
            losses, self.inner_losses = losses if unnamed is None else self.inner_losses | losses, {}
        if losses:
            self.losses, last = {}, next(reversed(losses.values()))
            rows = {name: one for name, one in losses.items() if name != "loss"} if self._has_several(losses) else {}
            if rows and "loss" not in losses and unnamed is not None:
                self._redundant.scraps.add("loss")  # it is one of those, and not always the same one
            rows |= {"loss": last} if "loss" in losses or unnamed is not None else {}
        else:
            rows = {"loss": as_metric(unnamed)}
        for name, metric in rows.items():
            if metric is not None and name not in self.logged:
                self._add_each_step((step, name, metric))
                self._unnamed = "loss" if name == "loss" else self._unnamed

    def _has_several(self, losses: Collection[str]) -> bool:
        self._loss_variables.update(losses)
        return len(self._loss_variables) > 1

    def _add_if_new(self, step: int, name: str, value: Any) -> None:
        if name not in self.logged and self._is_new(name, value) and (metric := as_metric(value)) is not None:
            self._latest[name] = _identity(value)
            self._record((step, name, metric), False)
            self.unseen.discard(name)

    def _is_new(self, name: str, value: Any) -> bool:
        known = self._latest.get(name, UNBOUND)
        if type(known) is tuple:
            return known[0]() is not value or known[1] != (0 if value.is_inference() else value._version)
        return known is not value

    def _read_histories(
        self, frame: Frame, loop: Loop, variables: Mapping[str, object], step: int, known: list[str]
    ) -> None:
        """Lists that grow by one number a pass: `val_losses.append(...)`, `history["acc"].append(...)`."""
        if loop.site not in self._appends:
            self._appends[loop.site] = [*_appended_to(frame, loop.site, known), *_histories_of(frame, variables)]
        for owner in self._appends[loop.site]:
            for name, items in _lists_at(owner, variables).items():
                if items and self._lengths.get(name) != len(items):
                    self._lengths[name] = len(items)
                    last = list.__getitem__(items, -1)
                    is_row = is_a(last, dict) and _is_a_history(name)
                    for key, item in dict.items(last) if is_row else [(name, last)]:
                        is_wanted = (not self._chosen and words.has_a_metrics_word(str(key))) or key == self._also
                        if (
                            is_wanted
                            and key not in known
                            and type(item) is not bool
                            and (metric := as_metric(item)) is not None
                        ):
                            label = f"epoch {key}" if key in (*self._each_step, "loss") else str(key)
                            self._record((step, label, metric), False)


def _identity(value: Any) -> object:
    """What changes when a variable gets a new figure. It does not keep a tensor alive."""
    if not issubclass(type(value), torch.Tensor):
        return None if type(value) is tuple else value
    return weakref.ref(value), 0 if value.is_inference() else value._version


@functools.lru_cache(maxsize=4096)
def _sent_name(name: str) -> SentName:
    marked = SentName(name)
    marked.is_minor = not (words.has_a_metrics_word(name) or words.measure_of(name))
    return marked


def _appended_to(frame: Frame, loop: Site, known: list[str]) -> Iterator[ast.expr]:
    for site in frame.scope.sites[loop.index + 1 : loop.last + 1]:
        match site.node:
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr="append"), args=[item])):
                if next(one for one in site.ancestors() if one.is_loop) is loop and dotted(item) not in known:
                    yield owner


def _histories_of(frame: Frame, variables: Mapping[str, object]) -> Iterator[ast.expr]:
    """A library's trainer may leave the appending to its callbacks, as skorch does."""
    for name in own_attributes(variables.get("self")) if frame.scope.is_library else ():
        if "history" in name:
            yield ast.Attribute(ast.Name("self"), name)


def _lists_at(node: Any, variables: Mapping[str, object]) -> dict[str, list[Any]]:
    if name := dotted(node):
        value = value_at(name, variables)
        if not is_a(value, dict):
            return {name: value} if is_a(value, list) else {}
    holder = value_at(name or dotted(getattr(node, "value", node)), variables)
    return {str(key): items for key, items in holder.items() if is_a(items, list)} if is_a(holder, dict) else {}
