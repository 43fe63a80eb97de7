"""Tells of runs that died with an earlier kernel, and of loader workers that died outside any run."""

from __future__ import annotations

import contextlib
import hashlib
import json
import sys
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell

from ... import _log
from ..._control import runs
from ..._control.options import DEFAULT_FOLDER, Options
from ..._health import crashes
from ..._health.worker_deaths import WorkerDeaths


class CrashNotices:
    """Prints them in the main thread, between cells."""

    def __init__(self, shell: InteractiveShell, undo: contextlib.ExitStack) -> None:
        self.deaths = WorkerDeaths(undo)
        self._shell = shell
        for event, callback in (("pre_execute", self.deaths.guard), ("post_execute", self._tell_of_workers)):
            shell.events.register(event, callback)
            undo.callback(shell.events.unregister, event, callback)
        self.deaths.guard()

    def tell_of_crashes(self, place: Options) -> None:
        for folder in {place.folder, *self._other_folders(place)}:
            for report in crashes.reports(folder / place.notebook):
                print(report, file=sys.stderr)

    def remember_folder(self, options: Options) -> None:
        """The next `%load_ext` does not know this run's `--dir`."""
        folders = self._other_folders(options)
        if options.folder not in (Path(DEFAULT_FOLDER).absolute(), *folders):
            with _log.ignoring(OSError, "noting a run's folder for the next kernel"):
                self._list(options).parent.mkdir(exist_ok=True)
                self._list(options).write_text(json.dumps(list(map(str, [*folders[-9:], options.folder]))))

    def _list(self, place: Options) -> Path:
        key = hashlib.sha256(repr(place.notebook_file or Path.cwd()).encode()).hexdigest()[:16]
        return Path(self._shell.ipython_dir, "interruptible_kernel", f"{key}.json")

    def _other_folders(self, place: Options) -> list[Path]:
        try:
            return list(map(Path, json.loads(self._list(place).read_bytes())))
        except (OSError, ValueError, TypeError):
            return []

    def _tell_of_workers(self) -> None:
        self.deaths.guard()
        messages, self.deaths.messages = self.deaths.messages, []
        run = runs.find(None)
        for message in messages:
            if not (run and run._runner.owns_worker(message)):  # a run explains its own
                print(f"{message} That loader will fail when it is next used; make it again.", file=sys.stderr)
