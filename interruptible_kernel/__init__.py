"""Put `%%train` above your unchanged PyTorch loop, and stopping costs you neither the kernel nor the work."""

import os as _os
import pathlib as _pathlib
import typing as _typing

from ._control.runs import get, log
from ._errors import TrainingError

__all__ = ["TrainingError", "attempts", "get", "load", "log"]


def attempts(name: str | None = None) -> list[dict[str, _typing.Any]]:
    """A dict for each attempt on disk, with its settings and its last and best figures. It suits a DataFrame."""
    from ._attempts import overview

    return overview.as_data(name)


def load(path: str | _os.PathLike[str]) -> dict[str, _typing.Any]:
    """A checkpoint's contents, verified and decoded: `format`, `step`, `finished`, `objects` and `variables`."""
    from ._checkpoint.reading import Checkpoint

    return Checkpoint.read(_pathlib.Path(path).expanduser()).decoded()


def load_ipython_extension(shell: _typing.Any) -> None:
    from ._notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: _typing.Any) -> None:
    from ._notebook import extension

    extension.unload(shell)
