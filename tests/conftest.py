import os
import sys

import pytest
from lab import Lab


@pytest.fixture(autouse=True)
def _own_folder_and_main_module(tmp_path, monkeypatch):
    """`Lab` stands in for the main module, and changes the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setenv("CASE_SEED", "0")
    yield
    Lab.close_latest()


def require(is_there, what):
    """In CI nothing is skipped for being missing."""
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")
