"""Tells the user what their checkpoints hold, and what a resume would lack."""

from __future__ import annotations

from .. import _text
from .._control.control import Control
from .snapshot import Snapshot


class CheckpointNotices:
    """Says each thing once in a run."""

    def __init__(self, control: Control, *, is_rank_zero: bool) -> None:
        self._control, self._is_rank_zero = control, is_rank_zero
        self._told: set[str] = set()

    def describe(self, snapshot: Snapshot) -> None:
        """What is saved, what inflates the checkpoint, and what would make a resume approximate."""
        tell = self._control.tell
        if not self._told and self._is_rank_zero:
            self._told.add("")
            objects = _text.names(snapshot.objects) + ", " if snapshot.objects else ""
            tell(
                f"Checkpoints hold {objects}the random state and {len(snapshot.variables)} other "
                f"variable{'s' * (len(snapshot.variables) != 1)}."
            )
            if snapshot.frozen and not self._control.options.skips_frozen:
                tell(
                    f"{_text.size(snapshot.frozen)} of each checkpoint is frozen weights. If your set-up "
                    "loads them, `--skip-frozen` leaves them out."
                )
            if snapshot.unmatched:
                tell(
                    f"`--exclude` names {_text.names(sorted(snapshot.unmatched))}, and there is no such variable.",
                    is_warning=True,
                )
        for name in snapshot.large.keys() - self._told:
            tell(
                f"`{name}` adds {_text.size(snapshot.large[name])} to each checkpoint. If a resume can do "
                f"without it: `--exclude {name}`."
            )
        problems = [problem for problem in snapshot.record.problems if problem not in self._told]
        for gap in set(snapshot.gaps) - self._told:
            tell(gap, is_warning=True)
        if problems and snapshot.record.finished:
            tell(f"This would not come back with `--resume`:{_text.bullets(problems)}", is_warning=True)
        elif problems:
            tell(f"A resume after a restart would be approximate, because:{_text.bullets(problems)}", is_warning=True)
        for obstacle in set(snapshot.record.obstacles) - self._told:
            tell(
                f"After a restart this run can be loaded (`%train load`) but not resumed: {obstacle}.", is_warning=True
            )
        self._told.update(snapshot.large, snapshot.gaps, problems, snapshot.record.obstacles)
