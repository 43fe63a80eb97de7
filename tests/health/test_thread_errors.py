"""What cannot work in the training thread is explained, and each cure works."""

import pytest
from kernel import loop

from interruptible_kernel._health import diagnosis

SQLITE = "import sqlite3; db = sqlite3.connect(':memory:'{})\n"
TASK = "import asyncio; task = asyncio.ensure_future(asyncio.sleep({}, 1))\n"
GREENLET = "import greenlet; helper = greenlet.greenlet(lambda: 1)\n"
MAIN_ONLY = """
import threading
def set_up_the_device():
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("this must be called from the main thread")
"""


@pytest.mark.parametrize(
    ("setup", "use", "cures"),
    [
        (
            SQLITE.format(""),
            "db.execute('select 1')",
            {
                "check_same_thread=False": (SQLITE.format(", check_same_thread=False"), "", None),
                "open it in this cell": ("pass", SQLITE.format(""), None),
            },
        ),
        (
            TASK.format(1000),
            "await task",
            {
                "make it in this cell": ("task.cancel()", TASK.format(0), None),
                "`await` it in an earlier cell": (TASK.format(0) + "result = await task", "", "result"),
            },
        ),
        (GREENLET, "helper.switch()", {"make it, or the client": ("pass", GREENLET, None)}),
        (MAIN_ONLY, "set_up_the_device()", {"a cell without `%%train`": ("set_up_the_device()", "", "pass")}),
    ],
    ids=["sqlite3", "asyncio", "greenlet", "any other"],
)
def test_each_cure_works(kernel, setup, use, cures):
    """A cure is a cell to run first, lines for the top of the training cell, and perhaps a new last line."""
    kernel.must(setup)
    said = kernel.fails("%%train\n" + loop(1) + use)
    assert "a thread of its own" in said
    for advice, (before, above, new_use) in cures.items():
        assert advice in said
        kernel.must(before)
        assert "Finished 6 steps" in kernel.must("%%train\n" + above + loop(1) + (new_use or use))


def test_an_error_that_only_mentions_a_thread_gets_no_such_advice():
    assert diagnosis.explain(KeyError("the main thread of the story"), diagnosis.Evidence()) is None
