"""One checkpoint file: what `torch.save` writes, sealed with a checksum of every byte in the zip's comment."""

from __future__ import annotations

import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import torch

from .. import _text
from .._errors import CheckpointError, DamagedCheckpoint
from .atomic import replacing

FORMAT = 1
MAX_PICKLE_BYTES = 64 * 2**20
MAX_NESTING = 100

_SEAL = b"interruptible_kernel crc32 %08x"
_SEAL_PATTERN = re.compile(rb"interruptible_kernel crc32 ([0-9a-f]{8})")
_SEAL_BYTES = len(_SEAL % 0)
_CHUNK = 2**20


def write(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path) as temporary, open(temporary, "wb") as file:
        sealing = _Sealing(file)
        try:
            torch.save({"format": FORMAT, **contents}, sealing)  # type: ignore[arg-type]
        except RuntimeError:
            # torch hides a failed write behind "unexpected pos".
            if sealing.error:
                raise sealing.error from None
            raise
        sealing.seal()


def read(path: Path) -> dict[str, Any]:
    """The verified contents, with every tensor on the CPU."""
    name = _text.path(path)
    try:
        _verify(path, name)
    except OSError as error:
        raise CheckpointError(f"Cannot read {name}: {error.strerror or error}.") from None
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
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


class _Sealing:
    """Sums what passes through, holding back the last two bytes: the length of the zip's comment."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._checksum, self._tail = file, 0, b""
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        view = memoryview(data if len(data) >= 2 else self._tail + bytes(data)).cast("B")
        for part in (self._tail if len(data) >= 2 else b"", view[:-2]):
            self._pass_on(part)
        self._tail = bytes(view[-2:])
        return len(data)

    def flush(self) -> None:
        """The file is flushed as it closes."""

    def seal(self) -> None:
        self._pass_on(struct.pack("<H", _SEAL_BYTES))
        self._file.write(_SEAL % self._checksum)

    def _pass_on(self, data: bytes | memoryview) -> None:
        self._checksum = zlib.crc32(data, self._checksum)
        try:
            self._file.write(data)
        except OSError as error:
            self.error = error
            raise


def _verify(path: Path, name: str) -> None:
    with open(path, "rb") as file:
        start, size = file.read(4), file.seek(0, 2)
        file.seek(max(0, size - _SEAL_BYTES))
        tail = file.read()
        seal = _SEAL_PATTERN.fullmatch(tail)
        if seal and _checksum(file, size - _SEAL_BYTES) != int(seal[1], 16):
            raise _damaged(name, "its checksum does not match")
        if not b"PK\x03\x04".startswith(start):
            raise _foreign(name, "it is not a file that torch.save writes")
        try:
            with zipfile.ZipFile(file) as archive:
                _check_limits(archive, name)
                # A file that was opened and saved again has no seal, but each member still has its own sum.
                if not seal and (not tail.endswith(b"\0\0") or archive.testzip()):
                    raise _damaged(name, "its checksum does not match")
        except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
            raise _damaged(name, "it is cut short") from None


def _checksum(file: BinaryIO, count: int) -> int:
    file.seek(0)
    checksum = 0
    while count > 0 and (chunk := file.read(min(count, _CHUNK))):
        checksum, count = zlib.crc32(chunk, checksum), count - len(chunk)
    return checksum


def _check_limits(archive: zipfile.ZipFile, name: str) -> None:
    for member in archive.infolist():
        if member.compress_type != zipfile.ZIP_STORED or member.filename.endswith("/constants.pkl"):
            raise _foreign(name, "it holds compressed data or code")
        if member.filename.endswith(".pkl") and member.file_size > MAX_PICKLE_BYTES:
            raise CheckpointError(f"{name} is refused: its index is over the limit of {_text.size(MAX_PICKLE_BYTES)}.")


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
