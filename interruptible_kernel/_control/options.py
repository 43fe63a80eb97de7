"""What a run is asked to do. Imports no torch."""

from __future__ import annotations

import errno
import math
import os
import re
import stat
import sys
from dataclasses import dataclass, field
from pathlib import Path

from .. import _text
from .._errors import BadInput
from .._store.manifest import CellFacts
from .changes import Change
from .goal import Goal

DEFAULT_FOLDER = "train_runs"
UNNAMED_NOTEBOOK = "notebook"
COLAB_NOTEBOOK = "colab-"  # and its id
KEEP_ALL = 10**12

_DURATION = re.compile(r"(\d{1,15}(?:\.\d*)?|\.\d+) *(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?)", re.I | re.A)
_STEPS = re.compile(r"(\d[\d_]{0,17}) *(steps?)?", re.I | re.A)
_EPOCHS = re.compile(r"(\d{0,9}) *epochs?", re.I | re.A)
_SIZE = re.compile(r"(\d{1,15}(?:\.\d*)?|\.\d+) *([kmgt])i?b?", re.I | re.A)
_NAME = re.compile(r"\w[\w.+=-]*( [\w.+=-]+)*")
_RESERVED = re.compile(r"(checkpoints|con|prn|aux|nul|com\d|lpt\d)|.*\.", re.I)
_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[\d¹²³]) *(\..*)?", re.I)  # on Windows, whatever follows the dot
_LONGEST_PART, _LONGEST_PATH = 255, 3500  # bytes; a checkpoint's own path has to fit under the system's 4,096


@dataclass(frozen=True)
class Every:
    """How often periodic checkpoints are written."""

    steps: int | None = None
    seconds: float | None = 60.0
    stretches: bool = True  # the interval grows to keep the cost under 1%
    epochs: int | None = None


@dataclass(frozen=True)
class Options:
    """The flags of `%%train`, with their defaults filled in."""

    name: str = "train"
    folder: Path = Path(DEFAULT_FOLDER)
    notebook: str = UNNAMED_NOTEBOOK
    notebook_file: str = ""
    mirror: str = ""  # a URL with no credentials, or an absolute path
    resume: bool = False
    source: Path | None = None
    which: str = ""  # `--from best` and the like, until it has been turned into `source`
    changes: tuple[Change, ...] = ()  # by --set
    every: Every = Every()
    keep: int | None = None  # None thins the older ones out
    disk_budget: int | None = None  # bytes; None depends on the free space
    best: Goal | None = None
    finds_best: bool = True  # without a goal, it takes the first validation figure
    duration: float | None = None  # by --for
    pauses_on_nan: bool = False
    facts: CellFacts = field(default_factory=CellFacts)
    track: tuple[str, ...] = ()
    exclude: frozenset[str] = frozenset()
    skips_frozen: bool = False
    stall: float | None = None
    isolate: bool = False
    ranks: int = 0  # by --nproc
    retries: int = 0
    other_flags: tuple[str, ...] = ()  # as they were typed, for the line that resumes the run
    start_method: str = ""
    command: str = ""  # for a run without a notebook: the command that continues it
    trial: tuple[int, ...] = ()  # for `--check`: the steps at which to save; it stops at the last

    @property
    def is_isolated(self) -> bool:
        """Whether it trains in other processes than the notebook's."""
        return self.isolate or bool(self.ranks)

    @property
    def run_folder(self) -> Path:
        return self.folder / self.notebook / self.name


def verb_line(verb: str, options: Options) -> str:
    """A `%train` line that finds this run's files, in a new kernel too."""
    name = "" if options.name == Options.name and verb == "list" else f" {_text.argument(options.name)}"
    folder = _text.path(options.folder)
    return f"%train {verb}{name}" + ("" if folder == DEFAULT_FOLDER else f" --dir {_text.argument(folder)}")


def parse_every(text: str) -> Every:
    text = text.strip()
    if text.lower() == "off":
        return Every(None, None, stretches=False)
    if (match := _STEPS.fullmatch(text)) and (steps := int(match[1].replace("_", ""))):
        return Every(steps, None, stretches=False)
    if seconds := _seconds(text):
        return Every(None, seconds, stretches=False)
    if (match := _EPOCHS.fullmatch(text)) and (epochs := int(match[1] or 1)):
        return Every(None, None, stretches=False, epochs=epochs)
    raise BadInput(
        f"`--every` cannot be {_shown(text)}. Give steps (`200`), epochs (`1epoch`), a time (`90s`, `5m`, `1.5h`) or "
        "`off`."
    )


def parse_keep(text: str) -> int:
    if text.lower() == "all":
        return KEEP_ALL
    try:
        return parse_count("--keep", text, 1)
    except BadInput as error:
        raise BadInput(f"{error} `--keep all` keeps them all.") from None


def parse_duration(text: str) -> float:
    if seconds := _seconds(text.strip()):
        return seconds
    raise BadInput(f"`--for` cannot be {_shown(text)}. Give a time, such as `90s`, `20m` or `1.5h`.")


def parse_budget(text: str) -> int:
    if text.strip().lower() == "off":
        return 2**62
    if (match := _SIZE.fullmatch(text.strip())) and float(match[1]):
        return math.ceil(float(match[1]) * {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}[match[2].lower()])
    raise BadInput(
        f"`TrainMagics.disk_budget` cannot be {_shown(text)}. Give a size, such as `500MB` or `20GB`, or `off`."
    )


def parse_stall(text: str) -> float:
    text = text.strip()
    if text.lower() == "off":
        return math.inf
    if seconds := _seconds(text) or _seconds(text + "s"):
        return seconds
    raise BadInput(f"`--stall` cannot be {_shown(text)}. Give a time (`30s`, `5m`) or `off`.")


def parse_count(flag: str, text: str, least: int, most: int = 10**9) -> int:
    is_number = text.isascii() and text.isdecimal()
    if is_number and (len(text) > 100 or int(text) > most):
        raise BadInput(f"`{flag}` cannot be {_shown(text)}. The most that it takes is {most}.")
    if not is_number or int(text) < least:
        raise BadInput(
            f"`{flag}` cannot be {_shown(text)}. Give a whole number from {least} up, as in `{flag} {least + 2}`."
        )
    return int(text)


def parse_path(text: str) -> Path:
    """An absolute path that the system can be asked about. It need not exist."""
    try:
        path = Path(text).expanduser().absolute()
        fault = _fault_of(path)
    except RuntimeError:
        fault = f"there is no home folder for {_shown(Path(text).parts[0])}. For one in your own, begin with `~/`"
    except ValueError:
        fault = "it holds a character that no path can"
    except FileNotFoundError:
        fault = "the working folder has been deleted. Change to another with `%cd ~`"
    if fault:
        raise BadInput(f"{_shown(text)} cannot be used as a path: {fault}.")
    return path


def parse_variables(flag: str, text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(filter(None, (name.strip() for name in text.split(",")))))
    for name in names:
        if not all(part.isidentifier() for part in name.split(".")):
            raise BadInput(
                f"`{flag}` takes names of variables, and {_shown(name)} is not one. For example: `{flag} a,b`."
            )
    return names


def check_name(name: str) -> str:
    is_a_device = sys.platform == "win32" and _DEVICE.fullmatch(name)
    if not _NAME.fullmatch(name) or _RESERVED.fullmatch(name) or is_a_device or len(name.encode()) > 100:
        raise BadInput(
            f"{_shown(name)} cannot name a run, because it also names the run's folder. Use up to 100 letters, digits, "
            "`-`, `_` and `.`, as in `%%train resnet-18`. To choose where runs are kept, use `--dir PATH`."
        )
    return name


def notebook_folder(file: str) -> str:
    """The notebook's name, as a folder that every system and Jupyter can open."""
    stem = re.split(r"[\\/]", file)[-1].removesuffix(".ipynb")
    stem = re.sub(r'[<>:"|?*\x00-\x1f]', "_", stem).strip(". ")[:100]
    return f"{stem}_" if _RESERVED.fullmatch(stem) else stem or UNNAMED_NOTEBOOK


def _fault_of(path: Path) -> str:
    encoded = os.fsencode(path)
    if len(encoded) > _LONGEST_PATH or any(len(os.fsencode(part)) > _LONGEST_PART for part in path.parts):
        return "it is too long"
    try:
        mode = path.stat().st_mode
    except OSError as error:
        return "" if error.errno in (errno.ENOENT, errno.ENOTDIR) else _text.cause(error).lower()
    # Reading a pipe or a device may never end.
    return "" if stat.S_ISDIR(mode) or stat.S_ISREG(mode) else "it is neither a file nor a folder"


def _shown(text: str) -> str:
    return repr(_text.clip(text))


def _seconds(text: str) -> float | None:
    match = _DURATION.fullmatch(text)
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2][0].lower()] if match else None
