"""The one place for errors that are ignored on purpose.

The logger does not propagate, since a user's own log file must hold what it would hold without us. To read it:
`logging.getLogger("interruptible_kernel")`, with a handler and the level DEBUG.
"""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator

logger = logging.getLogger("interruptible_kernel")
logger.propagate = False
logger.addHandler(logging.NullHandler())
users_own: list[BaseException] = []  # raised by a signal handler of theirs, at whatever line the thread was


@contextlib.contextmanager
def ignoring(errors: type[Exception] | tuple[type[Exception], ...], doing: str) -> Iterator[None]:
    """Only for an error that cannot hide a wrong result, or that is reported in some other way."""
    try:
        yield
    except errors:
        ignored(doing)


def ignored(doing: str) -> None:
    """Call in an `except` block."""
    if any(error is sys.exception() for error in users_own):
        raise
    logger.debug("Ignored an error while %s", doing, exc_info=True)
