"""The state that an error left in the middle of a step, which is written only if the user asks.

It goes into a file of its own that no attempt lists. So `--resume` never takes it for a sound checkpoint, and it
never causes one to be pruned.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from pathlib import Path

from .. import _text
from .._errors import CheckpointError
from .._store import file
from .._store.file import Contents
from .snapshot import Snapshot


@dataclass
class HalfStep:
    """It holds the live tensors, and so keeps them in memory."""

    snapshot: Snapshot
    more: Contents
    folder: Path

    def write(self, folder: Path | None) -> tuple[Path, str]:
        """Return the file, and what to tell the user."""
        folder, step = folder or self.folder, self.snapshot.step + 1
        names = (f"half-step-{step:06}{f'-{number}' * (number > 1)}.pt" for number in itertools.count(1))
        path = next(folder / name for name in names if not (folder / name).exists())
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file.write(path, self.snapshot.contents() | self.more)
        except OSError as error:
            raise CheckpointError(f"Could not write to {_text.path(folder)}: {_text.cause(error)}.") from None
        named = _text.argument(_text.path(path))
        goes_on = f", and `--from {named}` on the `%%train` line goes on from it, approximately"
        return path, (
            f"Saved {_text.path(path)}. It holds half a step, so `--resume` passes it over. `%train load {named}` "
            f"loads it{goes_on * (not self.snapshot.record.obstacles)}."
        )
