"""What the user is told when a run pauses or ends."""

from __future__ import annotations

from .. import _text
from .advice import after_a_fix, how_to_continue, last_checkpoint, restart_line
from .control import Control
from .options import verb_line


def paused(control: Control) -> str:
    start = f"Paused at {control.status().position}."
    if control.divergence and not control.save_error:
        anyway = " To go on as it is: `%train resume`." * (not control.options.command)
        return f"{start} {_diverged(control)}{anyway}"
    if not control.save_error:
        return f"{start} Saved {control.checkpoint}.\n{_how_to_go_on(control)}"
    rescue = (
        "\nThe run is still in memory. Make room and `%train save`, or save elsewhere with "
        "`%train save --dir PATH`; then `%train resume`."
    )
    return (
        f"{start} {control.save_error} {last_checkpoint(control.checkpoint)}{'' if control.options.command else rescue}"
    )


def finished(control: Control, elapsed: float, *, is_early: bool = False) -> str:
    how = " early, by request, after" * is_early
    done = f"Finished{how} {control.step:,} steps in {_text.duration(elapsed)}."
    if control.save_error:
        return f"{done} {control.save_error} The results are in memory only: save them with torch.save()."
    if control.divergence:
        return (
            f"Diverged, and ended after {control.step:,} steps in {_text.duration(elapsed)}. "
            f"{_diverged(control)}{_best(control)}"
        )
    return f"{done} Saved {control.checkpoint}.{_best(control)}"


def stopped(control: Control, *, is_saved: bool, has_stepped: bool) -> str:
    start = f"Stopped at {_position(control, is_saved)}{', since the time of `--for` is up' * control.is_out_of_time}."
    if is_saved and control.divergence:
        return f"{start} {_diverged(control)}"
    if is_saved:
        return f"{start} Saved {control.checkpoint}.\n{_cannot_go_on(control) or how_to_continue(control.options)}"
    torn = " Memory may hold half a step." if control.is_torn and has_stepped else ""
    return f"{start}{torn} {last_checkpoint(control.checkpoint)}"


def failed(control: Control, explanation: str, *, is_saved: bool, problem: str) -> str:
    """`problem` is why a resume from the error's own checkpoint would be approximate."""
    if not control.step and not is_saved and not control.half_step:
        if explanation or control.checkpoint or control.options.ranks:
            return "\n".join(filter(None, ["Failed before a step had ended.", explanation, _what_now(control)]))
        return ""  # as in a plain cell, the traceback says it all
    if is_saved:
        kept = f"Saved {control.checkpoint}, between two steps, so {'no training' if problem else 'nothing'} is lost."
    else:
        why = control.save_error or "The error left half a step, so no checkpoint was written."
        kept = f"{why} {last_checkpoint(control.checkpoint)}"
    lines = [f"Failed at {_position(control, is_saved)}.", explanation, kept, _what_now(control)]
    if control.half_step:
        lines.append("`%train save` keeps what is in memory, in a file that is marked as half a step.")
    if _is_in_the_kernel(control) and "memory" in explanation:
        lines.append("The traceback keeps the step's tensors for `%debug`; `%train stop` frees them.")
    return "\n".join(filter(None, lines))


def _diverged(control: Control) -> str:
    assert control.divergence
    return f"{control.divergence.what}\n{control.divergence.way_back}".strip()


def _best(control: Control) -> str:
    if control.best is None:
        return ""
    where = _text.path(control.best.path) if control.options.command else f"`{verb_line('load', control.options)} best`"
    return f"\nBest: {control.best}. To use those weights: {where.replace('load train best', 'load best')}."


def _what_now(control: Control) -> str:
    if control.checkpoint:
        return _cannot_go_on(control) or after_a_fix(control.options)
    return restart_line(control.options) if control.step or control.half_step else ""


def _how_to_go_on(control: Control) -> str:
    if control.obstacle and not control.options.command:
        return "Continue with `%train resume`, in this kernel only."
    return _cannot_go_on(control) or how_to_continue(control.options)


def _cannot_go_on(control: Control) -> str:
    if not (control.obstacle and control.checkpoint):
        return ""
    path = _text.argument(_text.path(control.checkpoint.path))
    return f"It cannot be resumed: {control.obstacle}. `%train load {path}` loads its state."


def _is_in_the_kernel(control: Control) -> bool:
    return not (control.options.is_isolated or control.options.command)


def _position(control: Control, is_saved: bool) -> str:
    """In the middle of a step the bars may lag."""
    return control.status().position if is_saved else f"step {control.step:,}"
