"""What a run gets from the notebook that it runs in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .. import _log
from .kernel import figures
from .kernel.output import Route, Router
from .kernel.questions import Questions


@dataclass
class NotebookHost:
    """The `Host` of a run in a kernel or a terminal."""

    namespace: dict[str, object]
    history: Sequence[str]
    router: Router
    route: Route
    questions: Questions

    @contextlib.contextmanager
    def in_training_thread(self) -> Iterator[None]:
        with self.router.routing(self.route):
            try:
                yield
            finally:
                # A figure that cannot be drawn must not hide the outcome.
                with _log.ignoring(Exception, "showing the cell's figures"):
                    figures.show_and_rejoin()
                self.route.flush()

    def ask(self, question: Callable[[], str]) -> str:
        return self.questions.ask(question, self.route)
