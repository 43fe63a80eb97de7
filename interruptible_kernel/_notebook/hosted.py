"""Colab and Kaggle, whose machines do not last and whose notebooks are not files."""

from __future__ import annotations

import os
import re
import sys

from .. import _text
from .._control.options import COLAB_NOTEBOOK, DEFAULT_FOLDER, Options, notebook_folder
from .._store import mounts


def folder_without_a_file(session: object) -> str:
    """Colab may name its session after the notebook's id in Drive, which is the same on the next machine."""
    names = f"{session} {os.environ.get('JPY_SESSION_NAME', '')}"
    found = re.search(r"fileId=(\S+)", names)
    identity = found[1] if found else os.environ.get("COLAB_NOTEBOOK_ID", "").rpartition("/")[2]
    # The id of a notebook from GitHub is its long address, which differs at its end.
    return notebook_folder(COLAB_NOTEBOOK + re.sub(r"[^\w-]", "_", identity)[-80:] if identity else "")


def is_a_placeholder(file: str) -> bool:
    """Kaggle gives all notebooks the same two names."""
    return os.path.basename(file) in ("__notebook__.ipynb", "__notebook_source__.ipynb")


def warning(options: Options) -> str:
    """If the run's checkpoints will go with the machine."""
    is_kaggle = "KAGGLE_KERNEL_RUN_TYPE" in os.environ  # whose image is built on Colab's
    if options.mirror or not (is_kaggle or "COLAB_RELEASE_TAG" in os.environ or "google.colab" in sys.modules):
        return ""
    is_local = options.folder.name == DEFAULT_FOLDER or options.folder.parts[1:2] in (("content",), ("kaggle",))
    if not is_local or mounts.is_remote(options.folder):
        return ""
    folder = _text.path(options.folder)
    if is_kaggle:
        return (
            f"On Kaggle, {folder} will not last beyond this session, unless Persistence is on for files in the "
            "session's options. Turn that on, or keep a copy in a bucket: `%%train --mirror s3://BUCKET/runs`."
        )
    return (
        f"On Colab, {folder} will not last: it is deleted with this machine. To keep a copy in Drive, run "
        "`from google.colab import drive; drive.mount('/content/drive')`, and train with "
        "`%%train --mirror /content/drive/MyDrive/train_runs`."
    )
