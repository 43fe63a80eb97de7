"""Keeps the contents of a `TemporaryDirectory` that is open round the loop, as it holds the best weights so far.

A stop deletes the folder, and so may a restart. The resumed run gets a folder of the same name, with the same files.
"""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

from .. import _text

MOST_BYTES = 2**30
SavedFolders = dict[str, tuple[str, dict[str, bytes]]]  # by statement: the folder's name, and its files


class TemporaryFolders:
    """The folders that the run's own statements have made."""

    def __init__(self) -> None:
        self.earlier: SavedFolders = {}  # from a checkpoint
        self._paths: dict[str, Path] = {}  # by the statement that made each

    def make(self, statement: int, *arguments: Any, **keywords: Any) -> tempfile.TemporaryDirectory[str]:
        folder: tempfile.TemporaryDirectory[str] = tempfile.TemporaryDirectory(*arguments, **keywords)
        if str(statement) in self.earlier:
            made, name = folder.name, self.earlier[str(statement)][0]
            if name.startswith(Path(made).name[:3]):
                os.rmdir(made)
                folder.name = str(Path(made).with_name(name))
        self._paths = {key: path for key, path in self._paths.items() if path.is_dir()}
        self._paths[str(statement)] = Path(folder.name)
        os.makedirs(folder.name, 0o700, exist_ok=True)
        return folder

    def contents(self, problems: list[str]) -> SavedFolders:
        found: SavedFolders = {}
        for statement, folder in self._paths.items():
            files = [path for path in folder.rglob("*") if path.is_file()]
            if sum(path.stat().st_size for path in files) > MOST_BYTES:
                problems.append(f"the temporary folder {folder} holds over {_text.size(MOST_BYTES)}, and is not saved")
                files = []
            if folder.is_dir():
                found[statement] = folder.name, {}
            for path in files:
                try:
                    found[statement][1][path.relative_to(folder).as_posix()] = path.read_bytes()
                except PermissionError:  # on Windows, a library may keep its open file to itself
                    problems.append(f"{path} cannot be read, and is not saved. Close it before the step ends")
        return found

    def refill(self) -> None:
        earlier, self.earlier = self.earlier, {}
        for statement in earlier.keys() & self._paths.keys():
            folder = self._paths[statement].resolve()
            for name, data in earlier[statement][1].items():
                if (path := (folder / name).resolve()).is_relative_to(folder):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(data)
