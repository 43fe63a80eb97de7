"""An IPython shell with no front end of its own, for `%` and `!` lines and for `display`."""

from __future__ import annotations

from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


class PlainShell(InteractiveShell):
    """For the command line and spawned processes."""

    def enable_gui(self, gui: object = None) -> None:
        """`%matplotlib inline` asks, and there is no event loop to start."""

    def init_virtualenv(self) -> None:
        """The process has the path that it was meant to have."""

    @classmethod
    def start(cls) -> Any:
        shell = cls.instance(config=Config({"HistoryManager": {"enabled": False}}))
        shell.run_line_magic("colors", "nocolor")
        return shell
