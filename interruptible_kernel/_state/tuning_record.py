"""What a checkpoint says of the optimizers' settings: those that they were given, and those set since."""

from __future__ import annotations

from msgspec import Struct, field

from .settings import Setting

Value = int | float | tuple[float, ...]


class SetRecord(Struct):
    """The latest set of one setting."""

    value: Value
    step: int
    is_held: bool = False  # the optimizer keeps the value of the user's code, and this is put in for each step
    factor: float | None = None  # for a held rate that follows a schedule
    scale: float = 1.0  # by which all sets so far have rescaled torch's own schedulers
    shares: list[float] = field(default_factory=list)  # each group's part of the value, which a value of 0 would lose
    is_contested: bool = False  # other code is known to assign the setting


class OptimizerRecord(Struct):
    """One optimizer."""

    cls: str
    given: dict[str, list[Value]]  # for each group
    is_as_made: bool  # whether `given` was read before training could move it
    sets: dict[str, SetRecord] = field(default_factory=dict)
    displaced: list[float] = field(default_factory=list)  # the schedule's own rates, if edited by hand since a step


class TuningRecord(Struct):
    """It is handed on from each resume to the next."""

    optimizers: dict[str, OptimizerRecord] = field(default_factory=dict)
    line: dict[str, int] = field(default_factory=dict)  # the changes of the latest `--set`, and the step of each
    set_up: dict[str, Setting] = field(default_factory=dict)  # the settings behind what the run uses, as it began
    feeds: dict[str, list[str]] = field(default_factory=dict)  # the run's variables that were made from each of them
    answered: list[str] = field(default_factory=list)  # edits to the set-up that a set has made up for
