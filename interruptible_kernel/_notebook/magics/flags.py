"""The flags of `%%train`, and their `%config` defaults."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import traitlets
from IPython.core.magic import Magics

from ... import _text
from ..._attempts.selection import is_which
from ..._control import options as run_options
from ..._control.changes import parse_changes
from ..._control.goal import parse_goal
from ..._control.options import Options
from ..._errors import BadInput
from ..._store.attempts import is_kept
from .arguments import Arguments

CELL_FLAGS = {
    "--background": "",
    "--resume": "",
    "--from": "PATH",
    "--set": "lr=1e-4,weight_decay=0",
    "--best": "val_loss",
    "--for": "30m",
    "--on-nan": "pause",
    "--every": "5m",
    "--keep": "3",
    "--dir": "PATH",
    "--mirror": "s3://bucket/runs",
    "--track": "loss,acc",
    "--exclude": "cache,logits",
    "--skip-frozen": "",
    "--stall": "2m",
    "--isolate": "",
    "--retries": "2",
    "--nproc": "2",
}
_KEPT_FLAGS = (
    *("--every", "--keep", "--track", "--exclude", "--skip-frozen", "--stall", "--retries"),
    *("--best", "--for", "--on-nan"),
)


class Defaults(Magics):
    """What `%config TrainMagics` sets."""

    every = traitlets.CUnicode(
        "", help="The default for --every. Empty: each minute, stretched to cost under 1%.", config=True
    )
    keep = traitlets.Union(
        [traitlets.Int(min=1), traitlets.Enum(["all"])],
        default_value=None,
        allow_none=True,
        help="The default for --keep. None: older checkpoints are thinned out.",
        config=True,
    )
    disk_budget = traitlets.CUnicode(
        "", help="For each run's checkpoints, as in 50GB. Empty: 10 GB, or a quarter of the free space.", config=True
    )
    best = traitlets.Unicode("", help="The default for --best. Empty: the first validation metric.", config=True)
    on_nan = traitlets.Enum(["warn", "pause"], "warn", help="The default for --on-nan.", config=True)
    dir = traitlets.CUnicode(run_options.DEFAULT_FOLDER, help="The default for --dir.", config=True)
    mirror = traitlets.CUnicode("", help="The default for --mirror.", config=True)
    track = traitlets.Unicode("", help="The default for --track.", config=True)
    exclude = traitlets.Unicode("", help="The default for --exclude.", config=True)
    stall = traitlets.CUnicode("", help="The default for --stall. Empty: adapts to the run's pace.", config=True)
    isolate = traitlets.Bool(False, help="Whether %%train trains in a child process.", config=True)
    retries = traitlets.Int(0, min=0, help="The default for --retries, with --isolate or --nproc.", config=True)
    start_method = traitlets.Enum(
        ["", "fork", "spawn"], "", help="How child processes start. Empty: by fork where that is safe.", config=True
    )
    background = traitlets.Bool(False, help="Whether %%train returns at once.", config=True)


def options_of(given: Arguments, defaults: Defaults, place: Options) -> Options:
    flags = given.flags
    every, keep = flags.get("--every", defaults.every), flags.get("--keep", str(defaults.keep or ""))
    best, on_nan = flags.get("--best", defaults.best), flags.get("--on-nan", defaults.on_nan).lower()
    source, which = _source(flags["--from"], place) if "--from" in flags else (None, "")
    isolate = "--isolate" in flags or defaults.isolate
    ranks = run_options.parse_count("--nproc", flags["--nproc"], 1, most=1024) if "--nproc" in flags else 0
    if "--set" in flags and not flags.keys() & {"--resume", "--from"}:
        raise BadInput("`--set` needs `--resume` or `--from`. For a new run, change the setting in your code.")
    if "--retries" in flags and not (isolate or ranks):
        raise BadInput("`--retries` needs `--isolate` or `--nproc`: a crash in a thread takes the kernel with it.")
    if on_nan not in ("warn", "pause"):
        raise BadInput(f"`--on-nan` cannot be {_text.clip(on_nan)!r}. Give `warn` or `pause`.")
    return dataclasses.replace(
        place,
        isolate=isolate,
        ranks=ranks,
        retries=run_options.parse_count("--retries", flags.get("--retries", str(defaults.retries)), 0),
        other_flags=tuple(
            flag + f" {_text.argument(flags[flag])}" * bool(CELL_FLAGS[flag]) for flag in _KEPT_FLAGS if flag in flags
        ),
        start_method=defaults.start_method,
        resume="--resume" in flags,
        source=source,
        which=which,
        changes=parse_changes(flags["--set"]) if "--set" in flags else (),
        best=parse_goal(best) if best and best.lower() != "off" else None,
        finds_best=not best,
        duration=run_options.parse_duration(flags["--for"]) if "--for" in flags else None,
        pauses_on_nan=on_nan == "pause",
        skips_frozen="--skip-frozen" in flags,
        every=run_options.parse_every(every) if every else Options.every,
        stall=run_options.parse_stall(stall) if (stall := flags.get("--stall", defaults.stall)) else None,
        keep=run_options.parse_keep(keep) if keep else None,
        disk_budget=run_options.parse_budget(defaults.disk_budget) if defaults.disk_budget else None,
        track=run_options.parse_variables("--track", flags.get("--track", defaults.track)),
        exclude=frozenset(run_options.parse_variables("--exclude", flags.get("--exclude", defaults.exclude))),
    )


def _source(text: str, place: Options) -> tuple[Path | None, str]:
    path = run_options.parse_path(text)
    if path.exists() or is_kept(path):
        return path, ""
    if is_which(text):
        return None, text
    shown, listing = _text.clip(_text.path(path), 300), run_options.verb_line("list", place)
    raise BadInput(
        f"There is no {shown}. `{listing}` shows the checkpoints on disk; `--from` also takes `best`, a step or "
        "`attempt-2`."
    )
