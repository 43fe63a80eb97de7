"""One checkpoint file: what `torch.save` writes, sealed with a checksum of every byte in the zip's comment."""

from __future__ import annotations

import mmap
import re
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import torch
from zlib_ng import zlib_ng

from .. import _text
from .._errors import CheckpointError, DamagedCheckpoint
from . import archive
from .atomic import replacing

Contents = dict[str, Any]  # as `torch.load` gives a checkpoint
FORMAT = 2
MAX_PICKLE_BYTES = 64 * 2**20
MAX_RECORD_BYTES = 2**29
MAX_NESTING = 100

_SEAL_PATTERN = re.compile(rb"interruptible_kernel crc32 ([0-9a-f]{8})")
_TOO_MANY = (
    "the state has too many separate objects to be read back. Keep the largest list or dict in a few arrays, or "
    "`--exclude` it"
)
_MAPPED_FROM = 2**26  # bytes; a larger file is mapped, not read


def write(path: Path, contents: Contents) -> None:
    """Refuses what `read` would refuse, so that nothing is reported as saved that cannot be had back."""
    whole = {"format": FORMAT, **contents}
    states = [part for part in (whole, whole.get("loop_end")) if isinstance(part, dict)]
    if any(saved_state["run"].nbytes > MAX_RECORD_BYTES for saved_state in states if "run" in saved_state):
        raise CheckpointError(_TOO_MANY)
    with replacing(path) as temporary:
        if not archive.write(temporary, whole, MAX_PICKLE_BYTES):
            raise CheckpointError(_TOO_MANY)


def read(path: Path) -> Contents:
    """The verified contents, with every tensor on the CPU."""
    name = _text.path(path)
    try:
        _verify(path, name)
    except OSError as error:
        raise CheckpointError(f"Cannot read {name}: {error.strerror or error}.") from None
    try:
        # Windows could neither replace nor delete the file for as long as one of its tensors lived.
        maps = sys.platform != "win32" and path.stat().st_size >= _MAPPED_FROM
        contents = torch.load(str(path), map_location="cpu", weights_only=True, mmap=maps)
    except Exception as error:
        raise _foreign(name, "it holds more than tensors and plain data") from error
    version = contents.get("format") if isinstance(contents, dict) else None
    if type(version) is not int or version < 1:
        raise _foreign(name, "it has no format version")
    if version > FORMAT:
        raise CheckpointError(
            f"{name} has format {version}, newer than the format {FORMAT} that this release reads. "
            "Upgrade interruptible_kernel to use it."
        )
    if not (isinstance(contents.get("objects"), dict) and isinstance(contents.get("run"), torch.Tensor)):
        raise _foreign(name, "it has no record of a run")
    _check_nesting(contents, name)
    return dict(contents)


def _verify(path: Path, name: str) -> None:
    with open(path, "rb") as file:
        start, size = file.read(4), file.seek(0, 2)
        file.seek(max(0, size - archive.SEAL_BYTES))
        tail = file.read()
        seal = _SEAL_PATTERN.fullmatch(tail)
        if seal and _checksum(file, size - archive.SEAL_BYTES) != int(seal[1], 16):
            raise _damaged(name, "its checksum does not match")
        if not b"PK\x03\x04".startswith(start):
            raise _foreign(name, "it is not a file that torch.save writes")
        try:
            with zipfile.ZipFile(file) as members:
                _check_limits(members, name)
                # A file that was opened and saved again has no seal, but each member still has its own sum.
                if not seal and (not tail.endswith(b"\0\0") or members.testzip()):
                    raise _damaged(name, "its checksum does not match")
        except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
            raise _damaged(name, "it is cut short") from None


def _checksum(file: BinaryIO, count: int) -> int:
    if count < _MAPPED_FROM:
        file.seek(0)
        return zlib_ng.crc32(file.read(count))
    with mmap.mmap(file.fileno(), count, access=mmap.ACCESS_READ) as memory, ThreadPoolExecutor(2) as pool:
        half = count // 2
        first, second = pool.map(
            lambda part: zlib_ng.crc32(memoryview(memory)[part]), (slice(half), slice(half, count))
        )
    return zlib_ng.crc32_combine(first, second, count - half)


def _check_limits(members: zipfile.ZipFile, name: str) -> None:
    for member in members.infolist():
        if member.compress_type != zipfile.ZIP_STORED or member.filename.endswith("/constants.pkl"):
            raise _foreign(name, "it holds compressed data or code")
        if member.filename.endswith(".pkl") and member.file_size > MAX_PICKLE_BYTES:
            raise DamagedCheckpoint(
                f"{name} is refused: its index is over the limit of {_text.size(MAX_PICKLE_BYTES)}."
            )


def _check_nesting(contents: object, name: str) -> None:
    level = [contents]
    for _ in range(MAX_NESTING):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        if not level:
            return
    raise CheckpointError(f"{name} is refused: its data is nested deeper than the limit of {MAX_NESTING} levels.")


def _damaged(name: str, why: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(f"{name} is damaged: {why}.")


def _foreign(name: str, why: str) -> CheckpointError:
    return CheckpointError(f"{name} is not a checkpoint written by %%train: {why}. Nothing was loaded.")
