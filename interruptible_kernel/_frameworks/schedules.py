"""Lets the schedulers that a framework has built for a fit of a new length keep that length through a resume.

The checkpoint's would be at their end: a linear or cosine one would train on at a rate of zero.
"""

from __future__ import annotations

import bisect
import copy
import functools
import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any

_SHAPE = ("T_max", "total_steps", "total_iters", "_schedule_phases", "milestones", "_milestones", "lr_lambdas")


def remember(schedulers: Iterable[object]) -> Callable[[], None]:
    """Call before the state is restored, and the result afterwards."""
    shapes = [(one, [(part, _shape(part)) for part in _parts(one)]) for one in schedulers]

    def put_back() -> None:
        for scheduler, parts in shapes:
            if any(_comparable(_shape(part)) != _comparable(shape) for part, shape in parts):
                for part, shape in parts:
                    vars(part).update(shape)
                _set_the_rate(scheduler)

    return put_back


def _parts(scheduler: object) -> list[object]:
    return [scheduler, *(part for inner in getattr(scheduler, "_schedulers", ()) for part in _parts(inner))]


def _shape(scheduler: object) -> dict[str, object]:
    own = getattr(scheduler, "__dict__", {})
    return {
        name: [*map(_copied, own[name])] if name == "lr_lambdas" else copy.deepcopy(own[name])
        for name in _SHAPE
        if name in own
    }


def _copied(function: object) -> object:
    """With its own numbers, since a resume restores those in place."""
    if isinstance(function, functools.partial):
        return functools.partial(function.func, *function.args, **function.keywords)
    if not (isinstance(function, types.FunctionType) and function.__closure__):
        return function
    cells = [types.CellType(cell.cell_contents) if _holds_a_number(cell) else cell for cell in function.__closure__]
    return types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, tuple(cells))


def _holds_a_number(cell: types.CellType) -> bool:
    return cell != types.CellType() and type(cell.cell_contents) in (int, float)


def _comparable(shape: dict[str, Any]) -> object:
    numbers = [
        (one.args, one.keywords)
        if isinstance(one, functools.partial)
        else [cell.cell_contents for cell in getattr(one, "__closure__", None) or () if _holds_a_number(cell)]
        for one in shape.get("lr_lambdas", ())
    ]
    return shape | {"lr_lambdas": numbers}


def _set_the_rate(scheduler: Any) -> None:
    """To what the new schedule has at this step. Some work each rate out from the one before."""
    if hasattr(scheduler, "_milestones"):
        _set_the_rate(scheduler._schedulers[bisect.bisect_right(scheduler._milestones, scheduler.last_epoch)])
    elif not hasattr(scheduler, "_schedulers"):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of `get_lr` outside a step
            rates = getattr(scheduler, "_get_closed_form_lr", scheduler.get_lr)()
        for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
    scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]
