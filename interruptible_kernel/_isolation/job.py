"""What a training process is started with."""

from __future__ import annotations

from dataclasses import dataclass

from .._control.cell import Cell
from .._control.options import Options
from .child_output import ChildEnvironment
from .transfer.child_inputs import ChildInputs
from .transfer.process_settings import ProcessSettings


@dataclass
class Job:
    """Inherited by a fork, or pickled for a spawned process."""

    cell: Cell
    options: Options
    history: list[str]
    settings: ProcessSettings
    environment: ChildEnvironment
    inputs: ChildInputs | None  # for a fork; a spawned process is sent them pickled
    kernel: int
