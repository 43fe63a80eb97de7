"""The errors that users see. All derive from TrainingError, the only public one."""


class TrainingError(Exception):
    """Something went wrong with a run. The message says what is safe and what to do next."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows this in place of a traceback: our frames would tell the user nothing.
        return [str(self)]


class BadInput(TrainingError):
    """A flag, verb, name or cell that cannot be used. Nothing was changed."""


class Interrupted(TrainingError):
    """Ends a waiting cell with error status, so that the cells queued behind it are dropped."""


class CheckpointError(TrainingError):
    """A checkpoint cannot be written or used."""


class DamagedCheckpoint(CheckpointError):
    """A checkpoint's bytes are not the ones that were written."""


class MirrorError(CheckpointError):
    """The mirror cannot be reached, read or written."""


class ResumeRefused(TrainingError):
    """A checkpoint does not fit the notebook's code or objects."""
