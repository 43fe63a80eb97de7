"""Rescales the rest of the schedule of one of torch's own schedulers.

Each of them gives rates that are proportional to a few attributes of its own and of the groups. Scaling all of these
scales every later rate alike, and a checkpoint holds them as it holds any other state.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import lr_scheduler

from ... import _log
from ..._state.objects.looking import is_a, own_attributes
from .access import Optimizer, library_of, like

_OF_A_SCHEDULER = ("base_lrs", "max_lrs", "min_lrs", "default_min_lr", "eta_min", "_last_lr")
_OF_A_GROUP = ("initial_lr", "max_lr", "min_lr")
_NAME = re.compile(r"(?i:schedul|warmup)|LR$|Plateau")
# The others work the next rate out from the optimizer's present one.
_FORGETFUL = (
    *(lr_scheduler.LambdaLR, lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR),
    *(lr_scheduler.CosineAnnealingWarmRestarts, lr_scheduler.SequentialLR),
)


def driven_by(value: object) -> list[object]:
    """The optimizers that it holds, if it is a scheduler of any library."""
    if not _is_a_scheduler(type(value)) or library_of(value):  # type: ignore[arg-type]
        return []
    return [part for part in own_attributes(value).values() if library_of(part)]


@functools.lru_cache(maxsize=2048)
def _is_a_scheduler(cls: type) -> bool:
    return any(_NAME.search(base.__name__) for base in cls.__mro__)


def is_known(scheduler: object) -> bool:
    methods = (getattr(type(scheduler), name, None) for name in ("step", "get_lr", "_reduce_lr"))
    modules = {getattr(method, "__module__", None) for method in methods if method}
    return modules == {lr_scheduler.__name__}


def forgets_an_edit(scheduler: Any) -> bool:
    """Whether it will overwrite a rate that was assigned by hand."""
    if is_a(scheduler, lr_scheduler.SequentialLR) and scheduler.last_epoch >= max(scheduler._milestones, default=0):
        return forgets_an_edit(scheduler._schedulers[-1])
    return is_a(scheduler, _FORGETFUL) or any(map(forgets_an_edit, vars(scheduler).get("_schedulers", ())))


def outermost(schedulers: list[object]) -> list[object]:
    inner = {id(part) for one in schedulers for part in vars(one).get("_schedulers", ())}
    return [one for one in schedulers if id(one) not in inner]


def cycled(schedulers: Iterable[object]) -> Iterator[tuple[str, object]]:
    """The settings beside the rate that they assign, each with its scheduler."""
    for scheduler in schedulers:
        if vars(scheduler).get("cycle_momentum"):
            yield from ((key, scheduler) for key in ("momentum", "betas"))


def last_rates(scheduler: object) -> list[float]:
    return [float(rate) for rate in vars(scheduler).get("_last_lr", ())]


def note_rates(optimizer: Optimizer, schedulers: list[object]) -> None:
    """So that get_last_lr() gives the very rates of the groups, and not ones that were rounded another way."""
    for scheduler in outermost(schedulers):
        if len(held := vars(scheduler).get("_last_lr", ())) == len(rates := optimizer.rates()):
            vars(scheduler)["_last_lr"] = list(map(like, held, rates))


def peaks(optimizer: Optimizer, schedulers: list[object]) -> list[float]:
    """The rate that each group's schedule is stated in: its highest, for the usual ones."""
    stated = next((vars(one)["max_lrs"] for one in schedulers if "max_lrs" in vars(one)), None)
    groups = [group for group, _ in optimizer.slots("lr")]
    return [float(rate) for rate in stated or [one.get("max_lr", one.get("initial_lr", one["lr"])) for one in groups]]


def rescale(optimizer: Optimizer, schedulers: Iterable[object], factor: float) -> None:
    """All but the present rate. Nothing is changed in place, since lists and tensors may be shared."""
    for table, names in [
        *((vars(scheduler), _OF_A_SCHEDULER) for scheduler in schedulers),
        *((group, _OF_A_GROUP) for group in optimizer.groups()),
    ]:
        for name in names:
            if (held := table.get(name)) is not None:
                table[name] = [one * factor for one in held] if is_a(held, list | tuple) else held * factor


def have_moved(schedulers: Iterable[object]) -> bool:
    return any(vars(scheduler).get("last_epoch", 0) > 0 for scheduler in schedulers)


def on_the_curve(callback: Any, parts: Iterable[float] | None = None) -> list[float]:
    """The highest rate that fastai's scheduler gives each group at these parts of the fit, or at its next step."""
    with _log.ignoring(Exception, "reading a schedule"):
        rates = [callback.scheds["lr"](part) for part in parts or [callback.learn.pct_train]]
        table = torch.stack([torch.as_tensor(rate, device="cpu").flatten() for rate in rates])
        return [float(rate) for rate in table.amax(0).expand(len(callback.learn.opt.hypers))]
    return []
