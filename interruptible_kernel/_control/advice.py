"""What to tell the user to type next. Imports no torch."""

from __future__ import annotations

from .. import _text
from .options import DEFAULT_FOLDER, Options
from .status import Written


def resume_line(options: Options) -> str:
    if options.command:
        return options.command
    name = "" if options.name == Options.name else f" {_text.argument(options.name)}"
    where = f" --nproc {options.ranks}" if options.ranks else " --isolate" * options.isolate
    folder = _text.path(options.folder)
    return f"%%train{name}{where} --resume" + ("" if folder == DEFAULT_FOLDER else f" --dir {_text.argument(folder)}")


def how_to_continue(options: Options) -> str:
    here = "`%train resume`, or after a restart with " * (not options.command)
    return f"Continue with {here}`{resume_line(options)}`."


def after_a_fix(options: Options) -> str:
    if options.command:
        return f"After a fix, continue with `{options.command}`."
    return f"After a fix, continue with `%train resume`, or with `{resume_line(options)}` if you edit this cell."


def last_checkpoint(saved: Written | None) -> str:
    return f"The last checkpoint is of step {saved.step:,}: {saved}." if saved else "There is no checkpoint yet."
