"""A process that comes from a fork server gets the signal mask of the thread that asked for it.

A forked or spawned process inherits that mask, which is how the training thread protects its workers. One from a fork
server, the default on Linux from Python 3.14, inherits the server's. So each mask gets a server of its own. So does
each process, since a forked one cannot use its parent's.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from .._patches import replace_attribute

if sys.platform == "win32":
    by_signal_mask = contextlib.nullcontext
else:
    from multiprocessing import forkserver, resource_tracker

    _servers: dict[tuple[int, frozenset[int]], forkserver.ForkServer] = {}

    @contextlib.contextmanager
    def by_signal_mask() -> Iterator[None]:
        connect = forkserver.connect_to_new_process

        def connect_to_new_process(descriptors: list[int]) -> tuple[int, int]:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            if signal.SIGINT not in mask:
                return connect(descriptors)
            resource_tracker.ensure_running()  # the first call unblocks signals
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            server = _servers.setdefault((os.getpid(), frozenset(mask)), forkserver.ForkServer())
            server.set_forkserver_preload(vars(forkserver._forkserver)["_preload_modules"])
            return server.connect_to_new_process(descriptors)

        with replace_attribute(forkserver, "connect_to_new_process", connect_to_new_process):
            yield
