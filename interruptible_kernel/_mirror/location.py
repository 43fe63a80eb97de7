"""Reads what the user gave as a mirror."""

from __future__ import annotations

import re
from pathlib import Path

from .._control.options import parse_path
from .._errors import BadInput

_URL = re.compile(r"([a-z][a-z\d+.-]+)://(.*)", re.I | re.S)
_EXAMPLES = "Give a bucket, as in `s3://bucket/runs` or `gs://bucket/runs`, or a mounted folder."


def parse_mirror(text: str, local: Path) -> str:
    """A URL without credentials, or an absolute path; empty for none. No error repeats the text."""
    text = re.sub(r"(?i)^(file|local)://", "", text.strip())
    if text.lower() in ("", "off"):
        return ""
    if re.search(r":[^@]*@|\?", text.partition("://")[2]):
        raise BadInput(
            "The mirror's URL holds a password or a token, which would be saved with the notebook. Take it out, and "
            "put it where the driver looks: `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY` in `os.environ` for S3, "
            "or `FSSPEC_SFTP_PASSWORD` and the like."
        )
    if match := _URL.fullmatch(text):
        if match[1].lower() in ("memory", "http", "https") or not match[2].strip("/"):
            raise BadInput(f"That `{match[1]}://` URL names no place that can keep a run. {_EXAMPLES}")
        return f"{match[1].lower()}://{match[2].rstrip('/')}"
    if re.match(r"\w{2,}:", text):
        raise BadInput(f"The mirror is neither a plain URL nor a folder. {_EXAMPLES}")
    folder = parse_path(text)
    if folder.resolve().is_relative_to(local.resolve()):
        raise BadInput("The mirror cannot be inside the folder that it is a copy of. Change `--mirror` or `--dir`.")
    return str(folder)
