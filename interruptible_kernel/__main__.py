"""`python -m interruptible_kernel NOTEBOOK.ipynb [--resume]`."""

import argparse as _argparse
import pathlib as _pathlib
import sys as _sys

if __name__ == "__main__":
    _parser = _argparse.ArgumentParser(
        prog="python -m interruptible_kernel",
        description="Run a notebook with no browser, alone or under torchrun. SIGTERM and SIGINT checkpoint and exit.",
        epilog="Exit codes: 0 finished; 1 a cell failed; 2 not a notebook; 75 stopped, and --resume continues it.",
    )
    _parser.add_argument("notebook", metavar="NOTEBOOK.ipynb", type=_pathlib.Path)
    _parser.add_argument("--resume", action="store_true", help="continue each %%%%train cell from its checkpoint")
    _given = _parser.parse_args()

    from ._notebook import headless as _headless

    _sys.exit(_headless.run(_given.notebook, resume=_given.resume))
