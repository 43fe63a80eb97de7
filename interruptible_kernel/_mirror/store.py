"""Whole, verified files in an fsspec file system. Only the transfer process imports it."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import posixpath
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import fsspec

from .. import _credentials, _log, _text
from .._errors import MirrorError
from .._store import mounts
from .._store.manifest import Stored

_BLOCK, _MOST_BLOCKS = 2**23, 9000  # S3 takes 10,000 parts
_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_SMALL = 2**20  # bytes that do not matter in Drive's trash


class Store:
    """Paths are relative to the mirror's URL. `on_progress` is called whenever the store has answered."""

    def __init__(self, url: str, on_progress: Callable[[], None]) -> None:
        self.url, self._on_progress = url, on_progress
        self._is_a_folder = "://" not in url
        self._protocol = protocol = "file" if self._is_a_folder else url.partition("://")[0]
        if protocol not in fsspec.available_protocols():
            raise MirrorError(f"fsspec knows no `{protocol}://`. Try `s3://`, `gs://` or a mounted folder")
        try:
            self._files, self._root = fsspec.core.url_to_fs(url, use_listings_cache=False, **_options(protocol))
        except ImportError as error:
            driver = _DRIVERS.get(protocol)
            raise MirrorError(
                f"its driver is missing. Run `%pip install {driver}`" if driver else f"its driver is missing: {error}"
            ) from None
        self._mount = mounts.mount_point(Path(url)) if self._is_a_folder else None

    def check(self, *, writes: bool) -> None:
        """Raises unless it can be used. It never makes a bucket, nor a folder where a drive should be."""
        self._on_progress()
        if self._is_a_folder:
            _check_folder(Path(self.url))
            Path(self.url).mkdir(exist_ok=True) if writes else None
        elif self._protocol in _DRIVERS:
            bucket = self._root.partition("/")[0]
            try:
                self._files.ls(self._root)
            except FileNotFoundError as error:
                # Asking for the bucket itself would fail with credentials that are limited to a prefix.
                if "bucket does not exist" in str(error):
                    raise MirrorError(f"there is no bucket `{bucket}`. Create it, or mend the name") from None
        if writes:
            name = f".check-{secrets.token_hex(4)}"
            self.put(name, io.BytesIO(b"check"), 5)
            self.get(name, io.BytesIO())
            self.delete(name)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(posixpath.basename(one.rstrip("/")) for one in self._files.ls(self._at(folder), detail=False))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def sizes(self, folder: str) -> dict[str, int]:
        """Of all the files under it."""
        path = self._at(folder)
        return {posixpath.relpath(name, path): one["size"] for name, one in self._files.find(path, detail=True).items()}

    def read(self, name: str) -> bytes | None:
        try:
            return bytes(self._files.cat_file(self._at(name)))
        except FileNotFoundError:
            return None

    def get(self, name: str, target: BinaryIO | None) -> Stored:
        digest, size = hashlib.md5(usedforsecurity=False), 0
        with self._files.open(self._at(name), "rb", block_size=_BLOCK, cache_type="none") as file:
            while block := file.read(_BLOCK):
                digest.update(block)
                size += len(block)
                target.write(block) if target else None
                self._on_progress()
        return Stored(size, digest.hexdigest())

    def put(self, name: str, source: BinaryIO, size: int, between_blocks: Callable[[], None] = lambda: None) -> Stored:
        """The first `size` bytes. The file gets its name only once it is known to have arrived unchanged."""
        partial = posixpath.join(posixpath.dirname(name), f".{posixpath.basename(name)}.partial")
        block_size = _BLOCK * (1 + size // (_BLOCK * _MOST_BLOCKS))
        whole, parts, sent = hashlib.md5(usedforsecurity=False), [], 0
        if self._protocol not in _DRIVERS:  # which have no folders, and would make a missing bucket
            self._files.makedirs(posixpath.dirname(self._at(name)), exist_ok=True)
        file = self._files.open(self._at(partial), "wb", block_size=block_size)
        try:
            while block := source.read(min(block_size, size - sent)):
                between_blocks()
                file.write(block)
                whole.update(block)
                parts.append(hashlib.md5(block, usedforsecurity=False).digest())
                sent += len(block)
                self._on_progress()
            if self._is_a_folder:
                file.flush()
                os.fsync(file.fileno())
            file.close()
            stored = Stored(sent, whole.hexdigest())
            if not self._vouches_for(partial, whole.digest(), parts) and self.get(partial, None) != stored:
                raise MirrorError(f"{posixpath.basename(name)} was changed on its way there")
        except BaseException:
            with _log.ignoring(Exception, "giving up an upload"):
                if isinstance(file, fsspec.spec.AbstractBufferedFile) and not self._is_a_folder:
                    file.closed = True  # or collecting it would send the rest
                    file.discard()
                file.close()
                self.delete(partial)
            raise
        self._rename(partial, name)
        return stored

    def delete(self, name: str) -> None:
        path = self._at(name)
        try:
            if self._is_a_folder:
                os.truncate(path, 0)  # Drive moves a deleted file to its trash, where it still counts
            self._files.rm_file(path)
        except FileNotFoundError:
            return
        if self._is_a_folder and "/" in name and not os.listdir(os.path.dirname(path)):
            os.rmdir(os.path.dirname(path))

    def _at(self, name: str) -> str:
        self._on_progress()
        if self._mount and not os.path.ismount(self._mount):
            raise MirrorError(f"{self._mount} is no longer mounted")
        if self._is_a_folder and not os.path.isdir(self.url):
            raise MirrorError("the folder is not there")
        return posixpath.join(self._root, name).rstrip("/")

    def _vouches_for(self, name: str, md5: bytes, parts: list[bytes]) -> bool:
        """Whether the store's own checksum, as S3 and GCS give it, saves reading the file back."""
        facts = self._files.info(self._at(name))
        of_parts = f"{hashlib.md5(b''.join(parts), usedforsecurity=False).hexdigest()}-{len(parts)}"
        tag = str(facts.get("ETag", "")).strip('"')
        return tag in (md5.hex(), of_parts) or facts.get("md5Hash") == base64.b64encode(md5).decode()

    def _rename(self, partial: str, name: str) -> None:
        source, target = self._at(partial), self._at(name)
        if self._files.async_impl:  # whose `mv` takes a name with `[` for a pattern
            self._files.cp_file(source, target)
            self._files.rm_file(source)
        elif not self._is_a_folder:
            self._files.mv(source, target)
        elif os.path.isfile(target) and os.path.getsize(target) > _SMALL:
            os.replace(target, self._at(f"{partial}.old"))
            os.replace(source, target)
            self.delete(f"{partial}.old")
        else:
            os.replace(source, target)


def explain(error: Exception) -> str:
    """Why a transfer failed, with no credential in it."""
    text = _credentials.hide(_text.cause(error), _credentials.secrets_in(fsspec.config.conf))
    text = _text.clip(" ".join(text.split()), 300).rstrip(".")
    if isinstance(error, PermissionError) or "credentials" in type(error).__name__.lower():
        return f"access was refused ({text}). Check the credentials, and that they allow writing there"
    return text


def _options(protocol: str) -> dict[str, object]:
    """Retrying is done here, where it can be reported; botocore's own would hide an outage for minutes."""
    if _DRIVERS.get(protocol) != "s3fs":
        return {}
    given = fsspec.config.conf.get(protocol, {}).get("config_kwargs", {})
    return {"config_kwargs": {"retries": {"total_max_attempts": 1}} | given}


def _check_folder(folder: Path) -> None:
    if (drive := mounts.drive_of(folder)) and not mounts.is_mounted(drive):
        raise MirrorError(
            f"Google Drive is not mounted. Run `from google.colab import drive; drive.mount({str(drive.parent)!r})`"
        )
    if drive:
        folder.parent.mkdir(parents=True, exist_ok=True)
    elif not folder.parent.is_dir():
        raise MirrorError(f"there is no folder {folder.parent}. Mount its drive, or create it")
