"""Keeps an interrupt from ending the processes that the set-up started, such as a pool or vectorised environments.

Jupyter signals the kernel's whole process group, and the step that is being finished may need those processes. So they
spend the run in another group. Jupyter also ends a kernel by its group, so a small shell leads the other one, and kills
it when the kernel is gone.

The system moves only a forked child. One that was spawned, or that runs another program, still gets the interrupt.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Iterator

import psutil

from .. import _log

_LEADER = ("/bin/sh", "-c", "read line; kill -s KILL 0")  # its input ends when the kernel does


@contextlib.contextmanager
def children_moved_out() -> Iterator[None]:
    own = os.getpgrp() if hasattr(os, "setpgid") else 0
    # Moving a child to the group that it is in tells whether it can be moved.
    children = [child.pid for child in psutil.Process().children() if own and _move(child.pid, own, own)]
    if not children:
        yield
        return
    with subprocess.Popen(_LEADER, stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            for child in children:
                _move(child, own, leader.pid)
            yield
        finally:
            for child in children:
                _move(child, leader.pid, own)
            leader.kill()


def _move(process: int, source: int, target: int) -> bool:
    with _log.ignoring(OSError, "moving a child to another process group"):
        if os.getpgid(process) == source:
            os.setpgid(process, target)
            return True
    return False
