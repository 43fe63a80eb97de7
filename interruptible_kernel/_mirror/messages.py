"""What the kernel and the transfer process say to each other, as lines of JSON."""

from __future__ import annotations

from msgspec import Struct, field


class Pull(Struct, tag=True):
    """Bring the records of one run, or of all the notebook's."""

    mirror: str
    folder: str  # the notebook's, on this machine
    name: str | None
    writes: bool  # whether to prove that the mirror can be written


class Fetch(Struct, tag=True):
    """Download a checkpoint, by its receipt."""

    checkpoint: str


class Push(Struct, tag=True):
    """Upload from a run's folder at each `Wake`."""

    mirror: str
    folder: str
    kernel: int  # its process id


class Wake(Struct):
    """The run's folder has changed."""

    number: int
    is_urgent: bool  # the run has paused or ended
    is_last: bool = False
    attempt: str = ""  # the folder of its newest checkpoint, since machines' clocks may differ


class Report(Struct, omit_defaults=True):
    """An empty one only says that the store is answering."""

    notes: list[str] = field(default_factory=list)
    namesakes: list[str] = field(default_factory=list)  # other notebooks that have a run of this name
    error: str = ""
    is_damaged: bool = False
    is_checked: bool = False  # what follows may be large, and take longer
    done: int | None = None  # the number of the `Wake` whose urgent uploads have arrived; 0 for any other job
    steps: dict[str, int] = field(default_factory=dict)  # of each attempt's newest checkpoint there


Job = Pull | Fetch | Push
