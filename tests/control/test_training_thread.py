"""What the training thread takes over from the main one, and what it leaves behind."""

import threading

import pytest
from kernel import SETUP, loop
from lab import Lab

from interruptible_kernel._control import runs

pytestmark = pytest.mark.core


def test_a_forced_stop_that_lands_as_a_lock_is_taken_leaves_it_free(tmp_path):
    lab, is_held, is_taking = Lab(tmp_path, SETUP), threading.Event(), threading.Event()

    def take_the_lock():
        lock = runs.current.session.control.lock
        is_held.wait()
        is_taking.set()
        with lock:
            pass

    has_arrived = threading.Event()
    lab.plan[2] = lambda: (has_arrived.set(), take_the_lock())
    session = lab.start(loop())
    assert has_arrived.wait(120)
    with session.control.lock:
        is_held.set()
        assert is_taking.wait(120)
        session.force()
    session.thread.join(60)
    assert session.control.lock.acquire(timeout=30)
    session.control.lock.release()
    assert session.control.state == "stopped"


def test_what_torch_stashes_for_its_backward_threads_is_carried_in_and_outlives_the_thread(tmp_path):
    """As the CUDA graphs of `torch.compile` do it."""
    setup = """
import ctypes, sys, threading
local = threading.local()
def stash(name):
    setattr(local, name, {name: 1})
    torch._C._stash_obj_in_tls(name, getattr(local, name))
stash("earlier_trees")
ctypes.pythonapi.Py_IncRef(ctypes.py_object(local.earlier_trees))  # this thread outlives `local`
"""
    lab = Lab(tmp_path, setup)
    lab.train("seen = torch._C._get_obj_in_tls('earlier_trees')\nstash('later_trees')")
    lab.session.control.settings_after.apply()
    assert lab["seen, torch._C._get_obj_in_tls('later_trees')"] == ({"earlier_trees": 1}, {"later_trees": 1})
