"""What the user is told when a run pauses or ends."""

from __future__ import annotations

from .. import _text
from .._control.advice import after_a_fix, how_to_continue, last_checkpoint
from .._control.control import Control


def paused(control: Control) -> str:
    start = f"Paused at {control.status().position}."
    if not control.save_error:
        return f"{start} Saved {control.checkpoint}.\n{how_to_continue(control.options)}"
    rescue = (
        "\nThe run is still in memory. Make room and `%train save`, or save elsewhere with "
        "`%train save --dir PATH`; then `%train resume`."
    )
    return (
        f"{start} {control.save_error} {last_checkpoint(control.checkpoint)}{'' if control.options.command else rescue}"
    )


def finished(control: Control, elapsed: float) -> str:
    done = f"Finished {control.step:,} steps in {_text.duration(elapsed)}."
    if control.save_error:
        return f"{done} {control.save_error} The results are in memory only: save them with torch.save()."
    return f"{done} Saved {control.checkpoint}."


def stopped(control: Control, *, is_saved: bool, has_stepped: bool) -> str:
    start = f"Stopped at {_position(control, is_saved)}."
    if is_saved:
        return f"{start} Saved {control.checkpoint}.\n{how_to_continue(control.options)}"
    torn = " Memory may hold half a step." if control.is_torn and has_stepped else ""
    return f"{start}{torn} {last_checkpoint(control.checkpoint)}"


def failed(control: Control, explanation: str, *, is_saved: bool, has_stepped: bool) -> str:
    if not has_stepped:
        return explanation and f"Failed before the first step.\n{explanation}\nSaved: nothing; no step had run."
    options = control.options
    is_in_the_kernel = not (options.is_isolated or options.command)
    if is_saved:
        kept = f"The checkpoint is from between two steps, so nothing is lost: {control.checkpoint}."
    else:
        torn = "Memory may hold half a step, so it was not saved. " if is_in_the_kernel else ""
        kept = torn + last_checkpoint(control.checkpoint)
    lines = [f"Failed at {_position(control, is_saved)}.", explanation, f"Saved: {kept}"]
    if control.checkpoint:
        lines.append(after_a_fix(options))
    if is_in_the_kernel:
        lines.append(
            "The error is `ik.get().error`. Its traceback keeps the step's tensors for `%debug`; `%train stop` "
            "drops it."
        )
    return "\n".join(filter(None, lines))


def _position(control: Control, is_saved: bool) -> str:
    """In the middle of a step the bars may lag."""
    return control.status().position if is_saved else f"step {control.step:,}"
