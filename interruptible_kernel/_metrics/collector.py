"""Finds the metrics worth charting among a loop's variables, and reads them as its passes end."""

from __future__ import annotations

import ast
import functools
import numbers
import re
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .. import _log
from .._errors import TrainingError
from .._source.sites import Site, dotted
from .._state.object_registry import ObjectRegistry
from .._state.objects.kinds import is_optimizer_or_scheduler
from .._state.objects.looking import is_a
from .._tracing.frames import UNBOUND, Frame, Loop, value_at
from .history import MetricHistory
from .sent_curves import SentName, is_a_counter

_WORDS = (
    r"loss|losses|acc|accs|accuracy|accuracies|err|error|f1|auc|iou|dice|mae|mse|rmse|ppl|perplexity|reward|"
    r"elbo|nll|kl|psnr|bleu"
)
_METRIC = re.compile(rf"(^|[_./ ])({_WORDS})($|[_./ \d]|(?-i:[A-Z]))|loss", re.I)
_NOT_A_METRIC = re.compile(r"best|min_|max_|prev|last_|old_|_fn|func|weight|scale|running|total_|_total|sum|cum", re.I)
_HISTORY = re.compile(r"hist|log|metric|stat|result|record", re.I)
_is_a_history = functools.lru_cache(maxsize=1024)(_HISTORY.search)
_has_a_metrics_word = functools.lru_cache(maxsize=1024)(_METRIC.search)


@functools.lru_cache(maxsize=1024)
def looks_like_a_metric(name: str) -> bool:
    return bool(_METRIC.search(name)) and not _NOT_A_METRIC.search(name)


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
        self._names: dict[Site, tuple[list[str], list[str]]] = {}

    def after_step(self, frame: Frame, loop: Loop, step: int, unnamed_loss: object) -> bool:
        """Record the step's metrics. Return whether the loss has to be caught at `backward()`."""
        if loop is not self._loop:
            self._begin(frame, loop)
        variables, add = frame.variables() if frame.caller else self._registry.namespace, self._add_each_step
        has_loss = False
        for name in self._each_step:
            if name in self.logged:
                has_loss = True
                continue
            metric = as_metric(variables[name] if name in variables else value_at(name, frame.visible()))
            if metric is not None:
                add((step, name, metric))
                has_loss = True
        for name in self._sometimes:
            self._add_if_new(step, name, variables[name] if name in variables else value_at(name, frame.visible()))
        if self._chosen:
            return False
        if not has_loss and "loss" not in self.logged and (metric := as_metric(unnamed_loss)) is not None:
            add((step, "loss", metric))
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
        always, sometimes = self._names_in(frame, loop)
        # In `for phase in ["train", "val"]`, one variable holds the figures of both.
        phase = value_at(dotted(getattr(loop.site.node, "target", loop.site.node)), variables)
        prefix = "train_" * (type(phase) is str and phase.lower() in ("train", "training"))
        for name in (name for name in always + sometimes if name not in self._each_step):
            self._add_if_new(step, name if "train" in name else prefix + name, value_at(name, variables))
        if not self._chosen or self._also:
            self._read_histories(frame, loop, variables, step, always + sometimes)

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
            self.unseen.discard(name)

    def add_sent(self, step: int, values: Mapping[str, object]) -> None:
        """What the loop has sent to a tracker. The history drops what it has under another name."""
        for name, value in values.items():
            is_wanted = name in self._chosen if self._chosen else not is_a_counter(name)
            if is_wanted and type(value) is not bool and (metric := as_metric(value)) is not None:
                self._queue.append((step, _sent_name(name), metric))
                self.unseen.discard(name)

    def release(self) -> None:
        self._loop = self._optimizer = self.observer = None
        self._latest, self.wants = {}, lambda name: False

    def _record(self, row: tuple[int, str, object], is_each_step: bool | None = True) -> None:
        if self.observer:
            self.observer(row[1], row[2], is_each_step)
        self._queue.append(row)

    def _begin(self, frame: Frame, loop: Loop) -> None:
        is_known = self._loop is not None and self._loop.site is loop.site
        self._loop = loop
        self._each_step, self._sometimes = self._names_in(frame, loop)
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

    def _names_in(self, frame: Frame, loop: Loop) -> tuple[list[str], list[str]]:
        """The metrics that each pass assigns, and those that only some do."""
        if loop.site not in self._names:
            body = [site for site in frame.scope.sites[loop.site.index + 1 : loop.site.last + 1] if site.binds]
            if loop.role.value == "outer":
                body = [site for site in body if next(s for s in site.ancestors() if s.is_loop) is loop.site]
                in_inner_loops = {
                    n
                    for s in frame.scope.sites
                    if s.is_loop and s is not loop.site and loop.site.holds(s)
                    for n in s.all_binds
                }
                body = [site for site in body if site.has_call or site.reads or not site.binds & in_inner_loops]
            sums = {
                name for site in body if site.kind == "AugAssign" and loop.role.value == "step" for name in site.binds
            }
            always = {name for site in body if not site.is_conditional for name in site.binds}
            bound = dict.fromkeys(name for site in body for name in sorted(site.binds - sums))
            names = list(self._chosen) or sorted(filter(looks_like_a_metric, bound))
            names += [self._also] * (self._also in bound and self._also not in names)
            self._names[loop.site] = [n for n in names if n in always], [n for n in names if n not in always]
        return self._names[loop.site]

    def _add_if_new(self, step: int, name: str, value: Any) -> None:
        is_tensor = issubclass(type(value), torch.Tensor)
        if type(value) is tuple:  # no metric, and comparing it would compare its items
            return
        identity = (id(value), value._version) if is_tensor and not value.is_inference() else value
        known = identity if name in self.logged else self._latest.get(name, UNBOUND)
        if (known is not identity and not (type(identity) is type(known) is tuple and known == identity)) and (
            metric := as_metric(value)
        ) is not None:
            self._latest[name] = identity if type(identity) is tuple or not is_tensor else id(value)
            self._record((step, name, metric), False)
            self.unseen.discard(name)

    def _read_histories(
        self, frame: Frame, loop: Loop, variables: Mapping[str, object], step: int, known: list[str]
    ) -> None:
        """Lists that grow by one number a pass: `val_losses.append(...)`, `history["acc"].append(...)`."""
        if loop.site not in self._appends:
            self._appends[loop.site] = list(_appended_to(frame, loop.site, known))
        for owner in self._appends[loop.site]:
            for name, items in _lists_at(owner, variables).items():
                if items and self._lengths.get(name) != len(items):
                    self._lengths[name] = len(items)
                    is_row = is_a(items[-1], dict) and _is_a_history(name)
                    for key, item in dict.items(items[-1]) if is_row else [(name, items[-1])]:
                        is_wanted = (not self._chosen and _has_a_metrics_word(str(key))) or key == self._also
                        if is_wanted and key not in known and (metric := as_metric(item)) is not None:
                            label = f"epoch {key}" if key in (*self._each_step, "loss") else str(key)
                            self._record((step, label, metric), False)


@functools.lru_cache(maxsize=4096)
def _sent_name(name: str) -> SentName:
    marked = SentName(name)
    marked.is_minor = not _METRIC.search(name)
    return marked


def _appended_to(frame: Frame, loop: Site, known: list[str]) -> Iterator[ast.expr]:
    for site in frame.scope.sites[loop.index + 1 : loop.last + 1]:
        match site.node:
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr="append"), args=[item])):
                if next(one for one in site.ancestors() if one.is_loop) is loop and dotted(item) not in known:
                    yield owner


def _lists_at(node: Any, variables: Mapping[str, object]) -> dict[str, list[Any]]:
    if name := dotted(node):
        value = value_at(name, variables)
        return {name: value} if is_a(value, list) else {}
    holder = value_at(dotted(getattr(node, "value", node)), variables)
    return {str(key): items for key, items in holder.items() if is_a(items, list)} if is_a(holder, dict) else {}
