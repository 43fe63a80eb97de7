"""The verbs that work on files: list, clean and load."""

from __future__ import annotations

import time
from pathlib import Path

from ... import _log, _text
from ..._control import runs
from ..._control.options import Options
from ..._errors import BadInput, CheckpointError, ResumeRefused
from ..._store.attempts import Attempt, RunFolder, size_of


def has_checkpoint(place: Options) -> bool:
    return any(attempt.last for attempt in RunFolder(place.run_folder).attempts())


def latest_name(place: Options) -> str:
    times = {name: last.time for name, attempts in _runs(place).items() for a in attempts if (last := a.last)}
    return max(times, key=times.__getitem__, default=place.name)


def listing(place: Options, name: str | None) -> str:
    rows = [("run", "attempt", "step", "saved", "size", "state", "file")]
    for run, attempts in _runs(place).items():
        for attempt in attempts if name in (None, run) else ():
            for entry in attempt.checkpoints:
                path = attempt.folder / entry.file
                state = ("finished" if entry.finished else "unfinished") + ("" if entry.finite else ", NaN weights")
                when = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.time))
                size = _text.size(size_of(path))
                rows.append((run, str(attempt.number), f"{entry.step:,}", when, size, state, _text.path(path)))
    if len(rows) == 1:
        return f"There are no checkpoints in {_text.path(place.run_folder if name else place.run_folder.parent)}."
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def clean(place: Options) -> str:
    folder, live = RunFolder(place.run_folder), runs.live()
    if not folder.attempts():
        return f"There is nothing of `{place.name}` in {_text.path(place.run_folder.parent)}."
    if not (live and live._control.options.run_folder == place.run_folder):
        folder.acquire()
    try:
        attempts = folder.attempts()
        kept = next((attempt for attempt in reversed(attempts) if attempt.last), attempts[-1])
        lines = [_delete(attempt) for attempt in attempts if attempt.number < kept.number]
    finally:
        folder.release()
    if not lines:
        return f"`{place.name}` has no earlier attempts. Nothing was deleted."
    return f"Deleted from {_text.path(place.run_folder)}:{_text.bullets(lines, 50)}\nKept {kept.folder.name}."


def load(path: Path, namespace: dict[str, object]) -> str:
    from ..._checkpoint import search
    from ..._frameworks.adapters import describe_objects
    from ..._replay import loading

    if not path.exists():
        raise CheckpointError(f"There is no {_text.clip(_text.path(path), 300)}. {search.WHERE_TO_LOOK}")
    describe_objects()
    found = search.at_path(path, print)
    try:
        names, reasons = loading.load_into(found, namespace, strict=True)
    except ResumeRefused as error:
        code = f"import interruptible_kernel as ik; saved = ik.load({_text.path(found.path)!r})"
        raise ResumeRefused(f"{error}\nNothing was changed. `{code}` gives the saved tensors as they are.") from None
    names.sort(key=lambda name: name not in found.contents["objects"])
    gaps = f"\nWhat differs:{_text.bullets(reasons)}" if reasons else ""
    half = " and half a step more" * found.saved_state.record.half_step
    return f"Loaded step {found.step:,}{half} from {_text.path(found.path)} into {_text.names(names)}.{gaps}"


def _runs(place: Options) -> dict[str, list[Attempt]]:
    folder = place.run_folder.parent
    try:
        paths = sorted(folder.iterdir()) if folder.is_dir() else []
    except OSError as error:
        raise BadInput(f"Cannot read {_text.path(folder)}: {_text.cause(error)}.") from None
    found = {}
    for path in paths:
        with _log.ignoring(OSError, "reading a folder that may be someone else's"):
            found[path.name] = RunFolder(path).attempts()
    return found


def _delete(attempt: Attempt) -> str:
    sizes = [size_of(attempt.folder / entry.file) for entry in attempt.checkpoints]
    reached = f"up to step {attempt.last.step:,}, {_text.size(sum(sizes))}" if attempt.last else "no checkpoint"
    attempt.delete()
    return f"{attempt.folder.name} ({reached})" + (
        ", except files that are not ours" if attempt.folder.exists() else ""
    )
