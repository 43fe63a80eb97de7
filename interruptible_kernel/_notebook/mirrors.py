"""What a notebook does about `--mirror`: before a run, as it ends, and for the verbs that read the disk."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from pathlib import Path

from .. import _text
from .._control.control import Control
from .._control.options import Options
from .._mirror import transfers
from .._mirror.uploader import Uploader
from .._store.attempts import RunFolder

_AT_A_PAUSE = 3.0  # seconds that a cell waits for the upload, where the user wants the kernel back
_SILENT_FOR = 2.0
_LONGEST_OUTAGE = 30.0  # that the command line sits out before it exits


class Mirrors:
    """Belongs to the main thread."""

    def __init__(self) -> None:
        self._uploaders: dict[tuple[Path, str], Uploader] = {}

    def prepare(self, options: Options, meanwhile: Callable[[], None]) -> None:
        """Raises unless the mirror can be written. Even a fresh start has to know which attempts are there."""
        report = transfers.pull(options, options.name, writes=True, meanwhile=meanwhile)
        for note in report.notes:
            print(note, flush=True)
        if options.resume and report.namesakes and not RunFolder(options.run_folder).attempts():
            print(
                f"The mirror has `{options.name}` only under other notebooks' names: {_text.names(report.namesakes)}. "
                f"If this notebook was one of those, stop the run, and rename that folder to `{options.notebook}` in "
                "the mirror or give the notebook its old name.",
                flush=True,
            )

    def follow(self, control: Control) -> None:
        key = control.options.run_folder, control.options.mirror
        if earlier := self._uploaders.pop(key, None):
            earlier.close()
        control.mirror = self._uploaders[key] = Uploader(control)

    def wait(self, control: Control, is_interrupted: Callable[[], object], *, is_brief: bool) -> None:
        """The cell after a run may give the machine back, so a run that has ended waits while the mirror works."""
        if (mirror := control.mirror) is None or control.checkpoint is None:
            return

        def wait_for(seconds: float) -> None:
            deadline = time.monotonic() + seconds
            mirror.wait(lambda: time.monotonic() > deadline or mirror.is_stuck() or is_interrupted())

        wait_for(_AT_A_PAUSE if is_brief else _SILENT_FOR)
        if not (is_brief or mirror.status().is_current or mirror.is_stuck() or is_interrupted()):
            how = " An interrupt ends the wait, not the upload." * (not control.options.command)
            print(f"Sending the last checkpoint to the mirror.{how}", flush=True)
            wait_for(float("inf"))

    def wait_to_exit(self) -> bool:
        """Return whether all has arrived."""
        for uploader in self.pending():
            print(f"Waiting for the mirror {uploader.status().url}.", flush=True)
            uploader.wait_through_outages(_LONGEST_OUTAGE)
        print(self.unsent(), end="", file=sys.stderr)
        return not self.pending()

    def unsent(self) -> str:
        return "".join(
            f"The last checkpoint has not reached the mirror {uploader.status().url}. It is safe on this machine; "
            "the same command with `--resume` sends it.\n"
            for uploader in self.pending()
        )

    def pending(self) -> list[Uploader]:
        return [one for one in self._uploaders.values() if one.has_a_checkpoint and not one.status().is_current]
