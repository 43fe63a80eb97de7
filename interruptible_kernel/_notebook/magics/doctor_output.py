"""`%train doctor` in a cell: the machine's limits, or a loader's examination with a progress bar."""

from __future__ import annotations

import functools
import importlib.metadata
import sys
import time
from pathlib import Path

from IPython.core.getipython import get_ipython

from ... import _text
from ..._errors import BadInput, Interrupted
from ..._health import limits, resources, workers

_GB = 2**30


def machine(folder: Path, *, has_kernel: bool, has_buttons: bool) -> str:
    limit, left, is_container = resources.memory_bounds()
    memory = f"{_text.size(left)} free of {_text.size(limit)}" + " (the container's limit)" * is_container
    rows = [
        ("memory", memory, "Close other kernels." * (left < min(_GB, limit / 10))),
        ("cores", f"{resources.cores():g}", ""),
    ]
    if shared := limits.shared_memory():
        advice = "Loader workers may die: give the container `--shm-size=8g`." * (shared.left < _GB / 2)
        rows.append(("shared memory", f"{_text.size(shared.left)} free of {_text.size(shared.limit)}", advice))
    if files := limits.descriptors():
        advice = "Raise `ulimit -n` before starting Jupyter." * (files.left < 900)
        rows.append(("open files", f"{files.used:,} in use; the limit is {files.limit:,}", advice))
    if disk := limits.disk(folder):
        rows.append(
            (
                "disk",
                f"{_text.size(disk.left)} free for {_text.path(folder)}",
                "Make room, or use `--dir`." * (disk.left < _GB),
            )
        )
    method = workers.start_method()
    rows.append(
        ("start method", method, "Datasets for workers have to be imported from a .py file." * (method != "fork"))
    )
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("ipywidgets", "ipykernel"))
    advice = "" if has_buttons else "Buttons cannot work in a waiting cell here: use the verbs."
    rows.append(("widgets", versions if has_kernel else "none in a terminal; progress is text", advice * has_kernel))
    return "\n".join(f"{'!!' if advice else 'ok'}  {name:14}{value}. {advice}".rstrip() for name, value, advice in rows)


def examine(expression: str, namespace: dict[str, object], start_method: str = "") -> None:
    """Its processes start as those of `--isolate` do."""
    from ..._health.doctor import Doctor, can_examine
    from ..._isolation.launcher import choose_start_method
    from ..._isolation.portable import Portable

    try:
        subject = eval(expression, namespace)
    except Exception as error:
        said = _text.clip(f"{type(error).__name__}: {error}", 200)
        raise BadInput(f"`{_text.clip(expression)}` gives {said}. {_what_to_name(namespace)}") from None
    several = getattr(subject, "loaders", None) if type(subject).__module__.startswith("fastai") else None
    for name, one in {f"{expression}[{n}]": one for n, one in enumerate(several or ())}.items() or [
        (expression, subject)
    ]:
        if not can_examine(one):
            what = "class" if isinstance(one, type) else type(one).__name__
            raise BadInput(f"`{_text.clip(name)}` is a {what}, not a loader or a dataset. {_what_to_name(namespace)}")
        bar = _Bar()
        portable = functools.partial(
            Portable, namespace=namespace, provided=getattr(get_ipython(), "user_ns_hidden", {})
        )
        doctor = Doctor(name, one, bar.show, can_fork=choose_start_method(start_method) == "fork", portable=portable)
        try:
            report = doctor.examine()
        except KeyboardInterrupt:
            raise Interrupted(f"Interrupted. {doctor.so_far()}") from None
        finally:
            bar.clear()
        print(report)


def _what_to_name(namespace: dict[str, object]) -> str:
    from torch.utils.data import DataLoader, Dataset

    for cls in (DataLoader, Dataset):
        for name, value in namespace.items():
            if issubclass(type(value), cls) and not name.startswith("_"):
                return f"Try `%train doctor {name}`."
    return "Name a loader or a dataset."


class _Bar:
    """A progress bar on one line of text."""

    def __init__(self) -> None:
        self._shown_at, self._width = 0.0, 0

    def show(self, label: str, done: int, total: int | None) -> None:
        if time.monotonic() - self._shown_at > 0.25:
            filled = 30 * done // total if total else 0
            text = f"[{'#' * filled:.<30}] {done:,}/{total:,} {label}" if total else f"{done:,} {label}"
            print(f"\r{text:{self._width}}", end="", flush=True, file=sys.stdout)
            self._shown_at, self._width = time.monotonic(), len(text)

    def clear(self) -> None:
        print(f"\r{'':{self._width}}\r", end="", flush=True)
