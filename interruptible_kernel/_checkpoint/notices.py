"""Tells the user what their checkpoints hold, and what a resume would lack."""

from __future__ import annotations

from .. import _text
from .._control import advice
from .._control.control import Control
from .snapshot import Snapshot


class CheckpointNotices:
    """Says each thing once in a run."""

    def __init__(self, control: Control, *, is_rank_zero: bool) -> None:
        self._control, self._is_rank_zero = control, is_rank_zero
        self._told: set[str] = set()

    def describe(self, snapshot: Snapshot) -> None:
        """What is saved, what inflates the checkpoint, and what would make a resume approximate."""
        tell, options = self._control.tell, self._control.options
        if not self._told and self._is_rank_zero:
            self._told.add("")
            tell(self._contents(snapshot))
            if snapshot.frozen and not options.skips_frozen:
                tell(
                    f"{_text.size(snapshot.frozen)} of each checkpoint is frozen weights. If your set-up "
                    "loads them, `--skip-frozen` leaves them out."
                )
            if snapshot.unmatched:
                tell(
                    f"`--exclude` names {_text.names(sorted(snapshot.unmatched))}, and there is no such variable.",
                    is_warning=True,
                )
        for name in snapshot.large.keys() - snapshot.needless - self._told:
            subject = f"`{name}`" if name.isidentifier() else name.capitalize()
            tell(f"{subject} adds {_text.size(snapshot.large[name])} to each checkpoint.")
        if needless := sorted(snapshot.needless):
            size, them = _text.size(sum(snapshot.large[name] for name in needless)), "them" if needless[1:] else "it"
            tell(
                f"The run never changed {_text.names(needless)}, {size} of each checkpoint. If your set-up makes "
                f"{them} the same each time, `--exclude {','.join([*sorted(options.exclude), *needless])}` leaves "
                f"{them} out."
            )
        problems = [problem for problem in snapshot.record.problems if problem not in self._told]
        for gap in set(snapshot.gaps) - self._told:
            tell(gap, is_warning=True)
        if problems and snapshot.record.finished:
            tell(f"This would not come back with `--resume`:{_text.bullets(problems)}", is_warning=True)
        elif problems:
            tell(f"A resume after a restart would be approximate, because:{_text.bullets(problems)}", is_warning=True)
        for obstacle in set(snapshot.record.obstacles) - self._told:
            if (text := advice.not_resumable(options, obstacle)) not in self._control.warnings:
                tell(text, is_warning=True)
        if (why := snapshot.record.lacks_the_model) and why not in self._told:
            tell(f"Checkpoints lack the model, so this run cannot be resumed or loaded: {why}.", is_warning=True)
        self._told.update(snapshot.large, snapshot.gaps, problems, snapshot.record.obstacles, [why] * bool(why))

    def _contents(self, snapshot: Snapshot) -> str:
        objects, count = _text.names(snapshot.main_objects, 12), len(snapshot.variables)
        if not count:
            return f"Checkpoints hold {objects}{', and ' * bool(objects)}the random state."
        path = "PATH" if self._control.options.command else "ik.get().checkpoint"
        return (
            f"Checkpoints hold {objects}{', ' * bool(objects)}the random state and {count} other "
            f"variable{'s' * (count != 1)}.\nTo see {'them' if count > 1 else 'it'}: "
            f'`import interruptible_kernel as ik; ik.load({path})["variables"]`.'
        )
