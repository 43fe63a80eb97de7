"""CPU, memory and GPU memory of a process with its loader workers, against the container's limits."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from .. import _log

CGROUPS = Path("/sys/fs/cgroup")
_PRIVATE_MEMORY_EVERY = 5.0  # seconds; it takes a walk through each worker's page tables


@dataclass(frozen=True)
class Resources:
    """One reading of what the run uses."""

    cpu: float  # cores in use
    cores: float
    memory: int
    memory_limit: int
    memory_left: int
    is_container: bool = False
    workers: int = 0
    gpu: tuple[int, int] | None = None

    def with_others(self, others: list[Resources]) -> Resources:
        """Of several ranks on one machine."""
        each = [self, *others]
        gpus = [one.gpu for one in each if one.gpu]
        totals: dict[str, Any] = {
            name: sum(getattr(one, name) for one in each) for name in ("cpu", "memory", "workers")
        }
        return replace(
            self, **totals, gpu=(sum(used for used, _ in gpus), sum(all for _, all in gpus)) if gpus else None
        )


class Meter:
    """Takes readings. CPU use is since the previous one."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._cores = cores()
        self._workers: dict[int, psutil.Process] = {}
        self._private: dict[int, int] = {}
        self._private_read = 0.0
        self._process.cpu_percent()

    def read(self, worker_ids: Iterable[int]) -> Resources:
        cpu, memory = self._process.cpu_percent(), self._process.memory_info().rss
        is_due = time.monotonic() - self._private_read > _PRIVATE_MEMORY_EVERY
        workers, private = {}, {}
        for pid in worker_ids:
            with _log.ignoring(psutil.Error, "measuring a worker"):
                worker = self._workers.get(pid) or psutil.Process(pid)
                cpu += worker.cpu_percent()
                private[pid] = _private_memory(worker) if is_due or pid not in self._private else self._private[pid]
                workers[pid] = worker
        self._workers, self._private = workers, private
        self._private_read = time.monotonic() if is_due else self._private_read
        limit, left, is_container = memory_bounds()
        return Resources(
            cpu / 100, self._cores, memory + sum(private.values()), limit, left, is_container, len(workers)
        )


def _private_memory(worker: psutil.Process) -> int:
    """A forked worker's RSS would count the kernel's pages again. macOS, which spawns them, tells only root more."""
    return int(worker.memory_info().rss if sys.platform == "darwin" else worker.memory_full_info().uss)


def memory_bounds() -> tuple[int, int, bool]:
    """The memory limit, how much of it is left, and whether a container sets it."""
    machine = psutil.virtual_memory()
    bounds = machine.total, machine.available, False
    for folder in _control_groups("memory"):
        limit = _number(folder / "memory.max") or _number(folder / "memory.limit_in_bytes")
        if limit and limit < bounds[0]:
            used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes") or 0
            counts = _counts(folder / "memory.stat")
            prefix = "total_" if "total_inactive_file" in counts else ""
            cache = counts.get(f"{prefix}inactive_file", 0) + counts.get(f"{prefix}active_file", 0)
            bounds = limit, min(bounds[1], max(0, limit - used + cache)), True
    return bounds


def out_of_memory_kills() -> int | None:
    """How many processes the system has killed for memory so far, where it tells."""
    files = [folder / name for folder in _control_groups("memory") for name in ("memory.events", "memory.oom_control")]
    counts = (_counts(path).get("oom_kill") for path in (*files, Path("/proc/vmstat")))
    return next((count for count in counts if count is not None), None)


def cores() -> float:
    count: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _control_groups("cpu"):
        with _log.ignoring((OSError, ValueError), "reading a CPU quota"):
            quota, period = (folder / "cpu.max").read_text().split()
            count = min(count, int(quota) / int(period))
        if (limit := _number(folder / "cpu.cfs_quota_us") or 0) > 0:
            count = min(count, limit / (_number(folder / "cpu.cfs_period_us") or 100_000))
    return count


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's groups, innermost first, in both versions of the interface."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / folder for folder in (own, *own.parents))


def _number(path: Path) -> int | None:
    try:
        return int(path.read_bytes())
    except (OSError, ValueError):
        return None


def _counts(path: Path) -> dict[str, int]:
    try:
        return {name: int(count) for name, count in (line.split() for line in path.read_text().splitlines())}
    except (OSError, ValueError):
        return {}
