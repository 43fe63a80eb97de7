"""An event loop for the training thread. The kernel's own is held up by the waiting cell."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Coroutine, Iterator


@contextlib.contextmanager
def own_event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Tasks that the cell leaves behind go on afterwards, as they would on the kernel's loop."""
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        yield loop
    finally:
        asyncio.set_event_loop(None)
        if not loop.is_closed() and asyncio.all_tasks(loop):
            threading.Thread(target=_finish, args=(loop,), name="train-tasks", daemon=True).start()
        else:
            loop.close()


def run_to_the_end(cell: Coroutine[object, None, object], loop: asyncio.AbstractEventLoop) -> None:
    """An error is raised from here, so that its traceback has none of the loop's frames."""
    task = loop.create_task(cell)
    try:
        loop.run_until_complete(asyncio.wait([task]))
    finally:
        task.cancel()  # if an interrupt has ended the wait
    task.result()


def _finish(loop: asyncio.AbstractEventLoop) -> None:
    while tasks := asyncio.all_tasks(loop):
        loop.run_until_complete(asyncio.wait(tasks))
    loop.close()
