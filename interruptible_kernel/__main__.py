"""`python -m interruptible_kernel NOTEBOOK.ipynb [--mirror URL] [--resume | --check]`."""

import argparse as _argparse
import pathlib as _pathlib
import sys as _sys

if __name__ == "__main__":
    _parser = _argparse.ArgumentParser(
        prog="python -m interruptible_kernel",
        description="Run a notebook with no browser, alone or under torchrun. SIGTERM and SIGINT checkpoint and exit.",
        epilog="Exit codes: 0 finished; 1 a cell failed, or --check found a difference; 2 not a notebook; 75 stopped "
        "or not yet in the mirror, and --resume continues it.",
    )
    _parser.add_argument("notebook", metavar="NOTEBOOK.ipynb", type=_pathlib.Path)
    _parser.add_argument("--mirror", metavar="URL", default="", help="also keep the runs in this bucket or folder")
    _mode = _parser.add_mutually_exclusive_group()
    _mode.add_argument("--resume", action="store_true", help="continue each %%%%train cell from its checkpoint")
    _mode.add_argument("--check", action="store_true", help="train a little, resume in a new process, and compare")
    _given = _parser.parse_args()

    if _given.check:
        from ._notebook.cli import check as _check

        _sys.exit(_check.run(_given.notebook))

    from ._notebook.cli import headless as _headless

    _sys.exit(_headless.run(_given.notebook, resume=_given.resume, mirror=_given.mirror))
