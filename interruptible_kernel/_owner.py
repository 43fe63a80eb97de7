"""Tells the user's code from a library's, which decides what is instrumented and what is saved."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig

_OURS = os.path.dirname(os.path.abspath(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("stdlib") + os.sep


def is_our_file(filename: str) -> bool:
    return filename.startswith(_OURS)


@functools.lru_cache(maxsize=4096)
def is_user_file(filename: str) -> bool:
    if filename.startswith("<"):
        return filename.startswith(("<ipython-input", "<cell"))
    parts = filename.split(os.sep)
    return not (filename.startswith((_OURS, *_STANDARD)) or "site-packages" in parts or "dist-packages" in parts)


def is_user_module(name: object) -> bool:
    if name == "__main__":
        return True
    filename = getattr(sys.modules.get(name), "__dict__", {}).get("__file__") if isinstance(name, str) else None
    return isinstance(filename, str) and is_user_file(filename)


def is_user_class(kind: type) -> bool:
    return is_user_module(kind.__module__)
