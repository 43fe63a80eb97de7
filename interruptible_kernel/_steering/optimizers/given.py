"""The settings that an optimizer was given, as opposed to those that a schedule or a set has moved it to."""

from __future__ import annotations

import torch

from ..._control.changes import Value
from ..._state.object_registry import ObjectRegistry, maker
from ..._state.settings import Setting
from ..._state.tuning_record import OptimizerRecord
from ..._tracing.fit_frame import FitFrame
from ..._tracing.trace import Trace
from . import schedules
from .access import as_value
from .reach import Reached

PEAK = "max_lr"  # a one-cycle schedule ignores the optimizer's own rate
_OF_FASTAI = ("lr", "weight_decay")  # each fit gives these anew; the others are as the last fit left them


def read(one: Reached, registry: ObjectRegistry, *, is_before_training: bool) -> OptimizerRecord:
    """The registry knows how the groups were made. Of a framework's optimizer, only an early look tells."""
    optimizer = one.optimizer
    groups, keys = optimizer.groups(), _OF_FASTAI if optimizer.library == "fastai" else optimizer.settings()
    tracked = [registry.of(group) for group in groups] if optimizer.library == "torch" else []
    first = [record.settings for record in tracked if record]
    is_tracked, cycled = len(first) == len(groups), dict(schedules.cycled(one.schedulers))
    given: dict[str, list[Value]] = {}
    for key in keys:
        values = _column(first, key) if is_tracked else optimizer.read(key)
        if key in cycled and key in (defaults := optimizer.defaults()):
            values = [defaults[key]] * len(groups)
        given[key] = values or optimizer.read(key)
    is_new = optimizer.library == "fastai" or not (optimizer.has_trained() or schedules.have_moved(one.schedulers))
    if optimizer.library == "torch":
        tables = first if is_tracked else groups
        given["lr"] = _column(tables, "initial_lr") or given.get("lr", [])
        # A tensor is no setting to the registry, and a scheduler that the cell makes adds its own keys later.
        left = _column([record.left or {} for record in tracked if record], PEAK)  # by a run in this kernel
        given[PEAK] = _column(tables, PEAK) or (peaks if (peaks := _column(groups, PEAK)) != left else [])
        if is_tracked and not is_new and not _column(first, "lr"):
            given["lr"] = []
    if one.callback:
        peaks_found = schedules.on_the_curve(one.callback, [part / 100 for part in range(100)])
        given[PEAK] = [float(f"{rate:.4g}") for rate in peaks_found]
    given = {key: list(map(_as_typed, values)) for key, values in given.items() if values}
    # A group that a line of the cell has changed under a name of its own is tracked anew, with the new values.
    is_retracked = any(record and maker(record.origin) and "param_groups" not in record.origin for record in tracked)
    is_as_made = not is_retracked and (is_tracked or (is_new and is_before_training))
    return OptimizerRecord(optimizer.cls.__name__, given, is_as_made)


def read_on_the_way_back(one: Reached, trace: Trace, *, is_same_kernel: bool) -> OptimizerRecord:
    """What the user gives it now, leaving out all that an earlier run or the way back may have moved."""
    registry = trace.registry
    optimizer, record = one.optimizer, read(one, registry, is_before_training=True)
    groups = [registry.of(group) for group in optimizer.groups()] if optimizer.library == "torch" else [None]
    whole = registry.of(optimizer.get())
    is_used = optimizer.has_trained() or schedules.have_moved(one.schedulers) or (whole and whole.left is not None)
    fits = {str(frame.serial) for frame in trace.frame.stack() if isinstance(frame, FitFrame)}
    is_used = is_used or (is_same_kernel and whole and maker(whole.origin) in fits)  # a trainer has kept it
    # load_state_dict() replaces the groups, and a fit's optimizer is only met as it is by then.
    if is_used and optimizer.library != "fastai" and not all(group and group.left is not None for group in groups):
        record.is_as_made = False
    if not all(groups) and optimizer.library != "fastai" and not optimizer.own_schedule():
        record.given = {key: values for key, values in record.given.items() if key not in one.writers}
    return record


def rate_key(given: dict[str, list[Value]]) -> str:
    return PEAK if PEAK in given else "lr"


def for_comparing(one: Reached, record: OptimizerRecord) -> dict[str, Setting]:
    """Without what is at its default, so that the list is short."""
    given = {key: values for key, values in record.given.items() if key != PEAK}
    given |= {"lr": rates} if (rates := record.given.get(rate_key(record.given))) else {}
    found: dict[str, Setting] = {"optimizer": record.cls}
    for key, value in ({key: max(values) for key, values in given.items()} | _as_set(record)).items():
        if key == "lr" or key in record.sets or not one.optimizer.is_default(key, value):
            found[key] = list(value) if isinstance(value, tuple) else value
    found |= {key: flag for key, flag in one.optimizer.flags().items() if not one.optimizer.is_default(key, flag)}
    if names := [type(scheduler).__name__ for scheduler in schedules.outermost(one.schedulers + one.others)]:
        found["scheduler"] = "+".join(names)
    elif name := one.optimizer.own_schedule():
        found["scheduler"] = name
    return found


def _as_set(record: OptimizerRecord) -> dict[str, Value]:
    return {key: made.value for key, made in record.sets.items()}


def _as_typed(value: Value) -> Value:
    """0.1, and not the nearest number of single precision."""
    short = float(f"{value:.7g}") if isinstance(value, float) else value
    return (
        short
        if isinstance(short, float) and torch.tensor(short, dtype=torch.float32, device="cpu").item() == value
        else value
    )


def _column(tables: list[dict[str, object]], key: str) -> list[Value]:
    return [value for table in tables if (value := as_value(table.get(key))) is not None]
