import collections
import contextlib
import linecache
import os
import sys

import pytest
from kernel import Kernel
from lab import Lab


@pytest.fixture(autouse=True)
def _own_folder_and_main_module(tmp_path, monkeypatch):
    """`Lab` stands in for the main module, and changes the working folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setenv("CASE_SEED", "0")
    yield
    Lab.close_latest()
    linecache.clearcache()  # or each run's crash record would hold the cells of all earlier tests


def require(is_there, what):
    """In CI nothing is skipped for being missing."""
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


@pytest.fixture(scope="session")
def _kernels():
    kernels = []
    yield kernels
    for kernel in kernels:
        kernel.__exit__()


@pytest.fixture
def kernel(_kernels, tmp_path, request):
    """A kernel with the set-up run and the extension loaded. It is shared, until a test fails."""
    if not _kernels:
        _kernels.append(Kernel(tmp_path))
    shared = _kernels.pop()
    with contextlib.ExitStack() as stack:
        stack.push(shared)
        shared.reset(tmp_path)
        yield shared
        if not request.node.has_failed and shared.manager.is_alive():
            stack.pop_all()
            _kernels.append(shared)


def pytest_addoption(parser):
    parser.addoption("--sample", metavar="K/N", help="of a test with many cases, run only the Kth of every N")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "kernel" in item.fixturenames:
            item.add_marker("kernel")
    if sample := config.getoption("--sample"):
        which, every = map(int, sample.split("/"))
        cases = collections.defaultdict(list)
        for item in items:
            cases[item.function].append(item)
        chosen = {item for own in cases.values() for item in own[(which - 1) % len(own) :: every]}
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    item.has_failed = report.failed or getattr(item, "has_failed", False)
    return report
