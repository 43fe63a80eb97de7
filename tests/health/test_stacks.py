"""Reading the training thread's stack from another thread must never harm the process."""

import gc
import linecache
import subprocess
import sys
import threading

import pytest
from kernel import PATIENCE, started

from interruptible_kernel._health.stacks import cell_sources, stack_of

pytestmark = pytest.mark.core

# Every few allocations start a collection that lets other threads run, as freeing a tensor does.
RACE = """
import gc, threading, time
from interruptible_kernel._health.stacks import cell_sources, stack_of

def narrow(depth):
    time.sleep(0)
    return depth and narrow(depth - 1)
def wide(depth, *rest, a=1, b=2):
    x = y = z = []
    return depth and wide(depth - 1)
def train():
    while True:
        narrow(20), wide(20), threading.Thread(target=int).start()
class Litter:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        time.sleep(0), is_over or Litter()

is_over, thread = False, threading.Thread(target=train, daemon=True)
thread.start()
while len(stack_of(thread)) < 4: time.sleep(0)
gc.freeze(), Litter(), gc.set_threshold(5)
names = {stack_of(thread)[3].name for _ in range(3000)}
is_over = True
print(names, gc.isenabled(), flush=True)
__import__("os")._exit(0)
"""


@pytest.mark.slow
def test_a_collection_while_a_stack_is_read_neither_crashes_nor_hangs():
    with started([sys.executable, "-c", RACE], stdout=subprocess.PIPE, text=True) as process:
        assert process.communicate(timeout=PATIENCE)[0] == "{'train'} True\n"


def test_a_stack_is_outermost_first_and_a_collector_that_was_off_stays_off():
    gc.disable()
    try:
        stack, is_enabled = stack_of(threading.current_thread()), gc.isenabled()
    finally:
        gc.enable()
    assert stack[-3].line.startswith("stack, is_enabled = stack_of(")
    assert (is_enabled, stack_of(threading.Thread())) == (False, [])


def test_a_finalizer_that_reads_source_does_not_break_the_reading_of_cells(monkeypatch):
    """As the warning for an unclosed file does, at whichever allocation the garbage collector starts."""
    cells = {f"<cell-{n}>": (1, None, ["x"], "") for n in range(5000)}
    monkeypatch.setattr(linecache, "cache", dict(cells))

    class Leak:
        def __del__(self):
            linecache.getline(__file__, 1)

    gc.collect()
    leak = Leak()
    leak.cycle = leak
    del leak
    assert cell_sources().keys() == cells.keys()
