"""Settles whether a resume is exact, and changes the verdict if later steps show that it was not."""

from __future__ import annotations

import weakref

from .._checkpoint.schema import Record
from .._control.control import Control
from .._distributed.ranks import Ranks
from .._metrics.repeated_steps import RepeatOutcome
from .._state.graph.report import ResumeReport

_EARLIER = "at an earlier resume, "


def settle(control: Control, ranks: Ranks, report: ResumeReport, record: Record) -> None:
    """Adds the reasons of earlier resumes, and those of the other ranks, to the report."""
    # Without their advice, which can no longer be followed.
    earlier = [why.removeprefix(_EARLIER).partition(". ")[0] for why in record.reasons or ()]
    now = {why.partition(". ")[0] for why in report.reasons}
    report.reasons += [_EARLIER + why for why in earlier if why not in now]
    first, *others = ranks.gather(report.reasons)
    report.reasons += [
        f"on rank {rank}, {why}" for rank, own in enumerate(others, 1) for why in own if why not in first
    ]
    control.resumed(report.reasons)


class LateEvidence:
    """What shows only after training has gone on. It holds the control weakly, since a tensor's hook holds it."""

    def __init__(self, control: Control) -> None:
        self.is_edited = False
        self._control = weakref.ref(control)

    def lost_graph_reached(self, path: str) -> None:
        self._make_approximate(
            f"`{path}` had a graph, which cannot be saved, and a backward pass has now reached it. Call backward() in "
            "the step that makes it"
        )

    def repeats_compared(self, outcome: RepeatOutcome) -> None:
        if (control := self._control()) is None:
            return
        if not outcome.difference:
            steps = f"{outcome.steps:,} steps" if outcome.steps > 1 else "1 step"
            control.tell(f"Checked: the {steps} repeated since the checkpoint gave the same losses as the first time.")
        elif self.is_edited:
            control.tell(f"The repeated steps differ, which your changes may explain: {outcome.difference}.")
        else:
            self._make_approximate(
                f"{outcome.difference}. Either the kernels are not deterministic, or some state is out of reach; "
                "`python -m interruptible_kernel NOTEBOOK.ipynb --check` tells which"
            )

    def _make_approximate(self, why: str) -> None:
        if (control := self._control()) and why not in (control.reasons or ()):
            control.resumed([why])
            control.tell(f"The resume is approximate after all: {why}.", is_warning=True)
