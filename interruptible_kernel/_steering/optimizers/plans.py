"""Checks a request against the optimizers in reach, and works out how each of its changes is to be made."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Sequence

from ... import _text
from ..._control.changes import Change, Value
from ..._errors import BadInput
from ..._state.tuning_record import OptimizerRecord, SetRecord
from . import schedules
from .holding import in_use
from .reach import Reached
from .writers import YOUR_CODE

_BELOW_ONE = re.compile(r"betas|beta_?\d|sqr_mom|rho")
_WHOLE = re.compile(r"iter|eval|size$|steps")
IN_RATIO = ("lr", "weight_decay")  # groups differ in these on purpose, as biases with no decay do


def shown(values: Iterable[Value]) -> str:
    """One value if all groups have the same."""
    texts = [f"({','.join(f'{n:.6g}' for n in one)})" if isinstance(one, tuple) else f"{one:.6g}" for one in values]
    return texts[0] if len(set(texts)) == 1 else _text.clip(f"[{', '.join(texts)}]", 100)


def label(one: Reached, key: str, among: Sequence[Reached]) -> str:
    return f"{one.name}.{key}" if len(among) > 1 else key


def match(changes: Iterable[Change], found: Sequence[Reached]) -> list[tuple[Reached, Change]]:
    """Raises for the first change that cannot be made. One that names an optimizer outranks one for all."""
    if not found:
        raise BadInput(
            "The run can reach no optimizer here. If it updates the weights by hand, pause it and assign its variable."
        )
    pairs: dict[tuple[str, str], tuple[Reached, Change]] = {}
    for change in sorted(changes, key=lambda change: bool(change.optimizer)):
        chosen = _chosen(change.optimizer, found)
        having = [one for one in chosen if change.key in one.optimizer.settings()]
        if not having:
            keys = list(dict.fromkeys(key for one in chosen for key in one.optimizer.settings()))
            close = difflib.get_close_matches(change.key.lower(), keys, 1, 0.7)
            raise BadInput(
                f"{_text.names(one.name for one in chosen)} {'has' if len(chosen) == 1 else 'have'} no setting "
                f"`{_text.clip(change.key)}` that can be set. {f'Did you mean `{close[0]}`? ' if close else ''}"
                f"The settings are {_text.names(keys, 20) or 'none'}."
            )
        for one in having:
            _check(one, change)
            pairs[one.name, change.key] = one, change
    return list(pairs.values())


def _chosen(name: str, found: Sequence[Reached]) -> Sequence[Reached]:
    if not name:
        return found
    chosen = [one for one in found if name in one.names] or [one for one in found if one.answers_to(name)]
    if len(chosen) != 1:
        problem = "Several optimizers are" if chosen else "No optimizer in reach is"
        choices = _text.names((one.name for one in chosen or found), 20)
        raise BadInput(f"{problem} called `{_text.clip(name)}`. The choices are {choices}.")
    return chosen


def _check(one: Reached, change: Change) -> None:
    key, value, optimizer = change.key, change.value, one.optimizer
    present = optimizer.read(key)[0]
    length, wanted = (len(side) if isinstance(side, tuple) else 0 for side in (value, present))
    if length != wanted:
        what = f"{wanted} numbers" if wanted else "one number"
        raise BadInput(f"`{key}` takes {what}, as in `{key}={shown([present])}`.")
    if _BELOW_ONE.fullmatch(key) and max(value if isinstance(value, tuple) else [value]) >= 1:
        raise BadInput(f"`{key}` has to be below 1, as in `{key}={shown([present])}`.")
    if _is_whole(key, present) and not (isinstance(value, int) and value):
        raise BadInput(f"`{key}` takes a whole number above 0, as in `{key}={present}`.")
    name = optimizer.cls.__name__
    makes_buffers_once = name == "RMSprop" or optimizer.library == "keras"
    if key == "momentum" and value and makes_buffers_once and not optimizer.defaults().get(key, present):
        raise BadInput(f"This {name} was made without momentum, and cannot take it up during a run.")
    if key == "lr" and name == "Rprop":
        raise BadInput("Rprop reads `lr` only at its first step. Set `step_sizes` or `etas` instead.")


def _is_whole(key: str, present: Value) -> bool:
    return isinstance(present, int) and bool(_WHOLE.search(key))


def writer_of(one: Reached, key: str, record: OptimizerRecord) -> str:
    """Who assigns the setting in a way that cannot be rescaled, if anybody."""
    cycled = {
        name: f"`{type(scheduler).__name__}`" for name, scheduler in schedules.cycled(one.schedulers + one.others)
    }
    earlier = record.sets.get(key)
    return one.writers.get(key) or cycled.get(key) or YOUR_CODE * bool(earlier and earlier.is_contested)


def own_rates(one: Reached, record: OptimizerRecord) -> list[float]:
    """Where the schedule stands, which is not in the groups if they have just been edited by hand."""
    rates = one.optimizer.rates()
    if one.callback and len(coming := schedules.on_the_curve(one.callback)) == len(rates):
        return coming
    if len(record.displaced) == len(rates):
        return record.displaced
    schedulers = schedules.outermost(one.schedulers)
    lasts = list(map(schedules.last_rates, schedulers))
    if one.writers.get("lr") or rates in lasts or not any(map(schedules.forgets_an_edit, schedulers)):
        return rates
    return next((last for last in lasts if len(last) == len(rates)), rates)


def reference(one: Reached, record: OptimizerRecord) -> list[float]:
    """The rates that a set of `lr` is measured against: the present ones, or the stated ones if those are 0."""
    if any(rates := own_rates(one, record)):
        return rates
    if any(rates := schedules.peaks(one.optimizer, one.schedulers)):
        return rates
    return [rate for rate in record.given.get("lr", ()) if not isinstance(rate, tuple)] or rates


def make(one: Reached, change: Change, record: OptimizerRecord, step: int, name: str) -> str:
    """Make a change that `match` has passed, and note it in the record. Return what to tell the user."""
    key, optimizer = change.key, one.optimizer
    before, writer = in_use(optimizer, key, record.sets.get(key)), writer_of(one, key, record)
    is_exact = isinstance(change.value, tuple) or _is_whole(key, before[0])
    value = change.value if is_exact else float(change.value)  # type: ignore[arg-type]
    made = SetRecord(value, step, is_held=bool(writer) or not optimizer.is_saved(key), is_contested=bool(writer))
    is_scheduled = key == "lr" and bool(writer or one.schedulers) and any(reference(one, record))
    if is_scheduled and isinstance(value, float):
        how = _rescale(one, made, value, record, writer)
    else:
        made.shares = _shares(before, record.sets.get(key)) if key in IN_RATIO else []
        made.is_held |= key == "lr" and bool(one.schedulers)
        if not made.is_held:
            optimizer.write(key, in_use(optimizer, key, SetRecord(value, step, is_held=True, shares=made.shares)))
        how = f" {writer} also sets it, and is overruled at each step." * bool(writer)
    record.sets[key] = made
    after = in_use(optimizer, key, made)
    if key in IN_RATIO and len(set(after)) > 1:
        how = f" The groups keep their ratios, with the largest at {shown([max(after)])}.{how}"
    return f"`{name}` was {shown(before)} and is now {shown(after)}.{how}"


def _rescale(one: Reached, made: SetRecord, value: float, record: OptimizerRecord, writer: str) -> str:
    optimizer, own, stated = one.optimizer, own_rates(one, record), reference(one, record)
    factor, earlier = value / max(stated), record.sets.get("lr")
    so_far = earlier.factor if earlier and earlier.is_held and earlier.factor is not None else 1.0
    record.displaced, made.scale = [], earlier.scale if earlier else 1.0
    if made.is_held or not value:  # scaling a scheduler by 0 would lose its schedule for good
        made.is_held, made.factor = True, factor
        if own != optimizer.rates():
            optimizer.write("lr", list(own))
        how = f" {writer or 'Its scheduler'} goes on setting it, and each step uses {factor:.3g} times that."
        how += " The optimizer itself shows the unscaled value."
    else:
        peak = max(schedules.peaks(optimizer, one.schedulers))
        made.scale *= factor
        schedules.rescale(optimizer, one.schedulers, factor)
        rates = present if any(own) and any(present := optimizer.rates()) else own
        optimizer.write("lr", [rate and value * (rate / max(rates)) for rate in rates])
        schedules.note_rates(optimizer, one.schedulers)
        how = f" The rest of the schedule is scaled by {factor / (so_far or 1):.3g}"
        how += "." if peak == max(stated) else f", as if it had been made with {shown([peak * factor])}."
    if not any(own):
        how += f" It is at 0 now, so {shown([value])} takes the place of its base rate, {shown([max(stated)])}."
    return how


def _shares(before: list[float], earlier: SetRecord | None) -> list[float]:
    if top := max(before):
        return [value / top for value in before]
    return earlier.shares if earlier else []
