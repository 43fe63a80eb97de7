"""The runs of this process, and the public handle on one. Imports no torch."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from .. import _text
from .._errors import BadInput, TrainingError
from .changes import Change
from .control import OVERDUE_AFTER, Control
from .runner import Runner
from .status import State


class MetricSink(Protocol):
    """What `ik.log` writes to."""

    def log(self, values: Mapping[str, object]) -> None: ...


class Restart(Protocol):
    """Runs a run's cell again, from its own checkpoint or from another."""

    def __call__(self, source: Path | None = None, changes: tuple[Change, ...] = ()) -> None: ...


class _Current(threading.local):
    """Set in a training thread only."""

    session: MetricSink | None = None


current = _Current()
_runs: dict[str, Run] = {}


class Run:
    """A run of `%%train`. Get one with `interruptible_kernel.get()`."""

    def __init__(self, runner: Runner, restart: Restart | None) -> None:
        self._runner, self._restart = runner, restart

    @property
    def _control(self) -> Control:
        return self._runner.control

    def __repr__(self) -> str:
        return f"<Run {self._control.options.name!r}: {self.state} at step {self.step:,}>"

    @property
    def state(self) -> State:
        return self._control.state

    @property
    def step(self) -> int:
        """The number of finished steps."""
        return self._control.step

    @property
    def metrics(self) -> dict[str, list[float]]:
        """Columns of equal length, `step` first: `pandas.DataFrame(run.metrics)`."""
        return self._runner.metrics()

    @property
    def error(self) -> BaseException | None:
        """What a failed run raised."""
        return self._control.error if self.state is State.failed else None

    @property
    def checkpoint(self) -> Path | None:
        """The newest checkpoint that is safely on disk."""
        return self._control.checkpoint.path if self._control.checkpoint else None

    @property
    def best(self) -> Path | None:
        """The checkpoint of the weights that had the best figure."""
        return self._control.best.path if self._control.best else None

    @property
    def verdict(self) -> str | None:
        """Either "exact" or "approximate"; None if the run has never been resumed."""
        reasons = self._control.reasons
        return None if reasons is None else "approximate" if reasons else "exact"

    @property
    def reasons(self) -> list[str]:
        """Why the verdict is approximate."""
        return list(self._control.reasons or ())

    def pause(self) -> None:
        """Finish the step, checkpoint and hold."""
        self._runner.pause()
        self._settle(lambda: self.state is not State.running)

    def resume(self) -> None:
        """Go on in the background. A stopped or failed run goes on from its checkpoint."""
        if self.state is State.finished:
            raise BadInput(
                f"`{self._control.options.name}` has finished. To train more, make its loop longer and add `--resume`."
            )
        if self.state._is_live:
            self._runner.resume()
        elif self._restart:
            self._restart()

    def save(self) -> Path | None:
        """Checkpoint at the end of this step, and return the file. After a failure in a step, save half of it."""
        if half_step := self._control.half_step:
            return half_step.write(None)[0]
        self._save(None)
        return self.checkpoint

    def stop(self) -> None:
        """Finish the step, checkpoint, and leave the cell's code."""
        self._runner.stop()
        self._settle(lambda: not self._control.wanted)

    def finish(self) -> None:
        """Finish the step, and leave the training loops as `break` would. The rest of the cell goes on running."""
        self._runner.finish()
        self._settle(lambda: self._control.wanted != "finish")

    def wait(self, timeout: float | None = None) -> State:
        """Wait until the run is no longer running, or for `timeout` seconds. Raises the error of a failed run."""
        if self._runner.thread is threading.current_thread():
            raise TrainingError("A run cannot wait for itself.")
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        # In slices, since on Windows an interrupt does not end a wait.
        while self.state is State.running and (left := deadline - time.monotonic()) > 0:
            self._control.wait_for(lambda: self.state is not State.running, min(left, 0.1))
        if self.error:
            raise self.error.with_traceback(self._control.traceback)
        return self.state

    def _save(self, folder: Path | None) -> None:
        self._settle(self._runner.save(folder))
        if self._control.save_error and self.state._is_live:
            raise self._control.save_error

    def _set(self, changes: tuple[Change, ...]) -> str:
        """Return what to tell the user."""
        self._settle(self._runner.save(changes=changes))
        if isinstance(outcome := self._control.changes_outcome, TrainingError):
            raise outcome
        return outcome or f"`{self._control.options.name}` has {self.state}, so nothing was set."

    def _settle(self, is_done: Callable[[], bool]) -> None:
        """Wait for a request, unless the step is overdue. From inside the loop, a request just stays posted."""
        control, deadline = self._control, time.monotonic() + OVERDUE_AFTER
        while self._runner.thread is not threading.current_thread() and not control.wait_for(is_done, 0.1):
            if time.monotonic() > deadline and control.activity not in ("saving", "ending"):
                raise TrainingError(overdue(self._runner))


def overdue(runner: Runner) -> str:
    if runner.control.activity == "saving":
        return "The step has ended, and the checkpoint is still being written. The panel shows when it is done."
    return (
        f"The step has not ended yet. The request stays pending, and the run is at:{runner.where()}\n"
        "Wait with `%train wait`, or give up on this step with `%train stop --force`."
    )


def add(runner: Runner, restart: Restart | None, *, continues: bool) -> Run:
    """A run that is resumed in this kernel keeps its handle."""
    name = runner.control.options.name
    earlier = _runs.pop(name, None)
    run = _runs[name] = earlier if earlier and continues else Run(runner, restart)
    run._runner, run._restart = runner, restart
    return run


def find(name: str | None) -> Run | None:
    return _runs.get(name) if name else next(reversed(_runs.values()), None)


def all_runs() -> list[Run]:
    return list(_runs.values())


def live() -> Run | None:
    return next((run for run in all_runs() if run.state._is_live), None)


def get(name: str | None = None) -> Run:
    """The run of that name in this kernel, or the latest run."""
    run = find(name)
    if run is None and _runs:
        raise BadInput(f"There is no run called {name!r} in this kernel, only {_text.names(_runs)}.")
    if run is None:
        raise BadInput("No run has started in this kernel. Put `%%train` on the first line of your training cell.")
    return run


def log(**values: object) -> None:
    """Chart and record numbers at the current step. Does nothing outside a run."""
    if current.session:
        current.session.log(values)
