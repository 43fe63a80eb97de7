"""Notebooks that are run from the command line."""

import os
import subprocess
import sys

from kernel import PATIENCE, started

COMMAND = [sys.executable, "-m", "interruptible_kernel"]


def notebook(*cells, **rest):
    return {"cells": [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells], **rest}


def running(*command, seed=0):
    env = {**os.environ, "CASE_SEED": str(seed), "IPYTHONDIR": os.path.abspath(".ipython"), "GLOO_SOCKET_IFNAME": "lo"}
    return started(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def outcome(process):
    said = process.communicate(timeout=PATIENCE)[0]
    return process.returncode, said
