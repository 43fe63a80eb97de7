"""What became of a training process that died, and whether to try again."""

from __future__ import annotations

import dataclasses
import time

from .. import _log, _text
from .._control.advice import after_a_fix
from .._control.control import Control
from .._control.options import Options
from .._control.status import State, Written
from .._errors import TrainingError
from .._health import crashes, stacks
from .._store.attempts import RunFolder, size_of
from .messages import Outcome


class Crashed(TrainingError):
    """A training process has died. The kernel has not."""


class Retries:
    """Counts a run's crashes, and explains the latest."""

    def __init__(self, control: Control) -> None:
        self._control, self._began = control, time.time()
        self._deaths: list[int] = []  # the steps after which they came
        self._report = ""

    def note_death(self, rank: int, exit_code: int | None) -> None:
        control = self._control
        self._find_the_checkpoint()
        who = f"Rank {rank}" if control.options.ranks else "The training process"
        how = "" if exit_code is None else stacks.ending(exit_code)
        saved = f"step {control.checkpoint.step:,}, in {control.checkpoint}" if control.checkpoint else "nothing yet"
        folder, step = crashes.folder_of(control.options.run_folder, rank), control.step
        self._report = f"{who} died as it started{f', with {how}' * bool(how)}."
        with _log.ignoring((OSError, ValueError, KeyError), "reading a crash record"):
            step, self._report = crashes.step_in(folder), f"{who} died{crashes.describe(folder, exit_code, saved)}"
        control.latest = dataclasses.replace(control.latest, step=step)
        self._deaths.append(step)

    def note_kill(self) -> None:
        """After a stop by force. The last report may be many steps old; the record is not."""
        control = self._control
        folder = crashes.folder_of(control.options.run_folder, 0)
        with _log.ignoring(OSError, "reading a crash record"):
            if (folder / "run.json").stat().st_mtime >= self._began:
                control.latest = dataclasses.replace(control.latest, step=max(control.step, crashes.step_in(folder)))

    def blames_a_worker(self, outcome: Outcome) -> bool:
        """Whether this failure is the crash of a loader's worker, and is to be retried as any other crash."""
        if not outcome.has_lost_a_worker or self._obstacle([*self._deaths, self._control.step]) is not None:
            return False
        self._deaths.append(self._control.step)
        self._report = outcome.summary.partition("\nAfter a fix")[0]
        return True

    def clear_up(self) -> None:
        """After the processes have gone. This kernel has told of them, so the next need not."""
        self._find_the_checkpoint()
        crashes.clear_all(self._control.options.run_folder)

    def next_options(self) -> Options | None:
        control = self._control
        if self._obstacle(self._deaths) is not None:
            return None
        source = f"step {control.checkpoint.step:,}" if control.checkpoint else "the beginning"
        count = f"{len(self._deaths)} of {control.options.retries}"
        control.tell(f"{self._report}\nTrying again from {source} (retry {count}).", is_warning=True)
        control.set_activity("starting")
        options = control.options
        if options.duration:
            options = dataclasses.replace(options, duration=max(0.01, options.duration - (time.time() - self._began)))
        if control.checkpoint is None:
            return options  # not as a resume, which would find an earlier attempt
        return dataclasses.replace(options, resume=True, source=control.restart_from())

    def verdict(self, state_of_the_objects: str) -> Crashed:
        control = self._control
        advice = after_a_fix(control.options) if control.checkpoint else ""
        return Crashed(
            "\n".join(filter(None, [self._report, self._obstacle(self._deaths), state_of_the_objects, advice]))
        )

    def _obstacle(self, deaths: list[int]) -> str | None:
        control = self._control
        if control.wanted in ("pause", "stop") or control.state is State.paused:
            return ""
        if not control.options.retries:
            return "`--retries 2` would have resumed by itself."
        if len(deaths) > 1 and deaths[-1] == deaths[-2]:
            return "The same step has died twice, so another try would not help."
        if len(deaths) > control.options.retries:
            return f"No retries are left; it has died after steps {_text.names(map(str, deaths)).replace('`', '')}."
        return None

    def _find_the_checkpoint(self) -> None:
        """One may have been written after the last report."""
        control = self._control
        for attempt in RunFolder(control.options.run_folder).attempts():
            if (last := attempt.last) and last.time >= self._began:
                path = attempt.folder / last.file
                control.checkpoint = Written(path, last.step, size_of(path), last.time)
