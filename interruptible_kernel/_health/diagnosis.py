"""Explains an error or a hang in plain words: what was observed, the likely cause, and what to try."""

from __future__ import annotations

import re
import signal
import traceback
from dataclasses import dataclass, field

from .. import _text
from . import limits, resources, stacks
from .workers import ITEM_NOTE, WorkerReport, item_in

_DOCTOR = "`%train doctor LOADER`, with your loader's name,"
# torch refuses each of these options without workers.
NO_WORKERS = "`num_workers=0`, with no `persistent_workers`, `prefetch_factor`, `timeout` or `multiprocessing_context`"

_OWN_THREAD = "`%%train` runs its cell in a thread of its own"
# The error's words, the cause and the cure. The first that matches counts.
_THREAD_BOUND = [
    (
        r"SQLite objects created in a thread",
        f"{_OWN_THREAD}, and a `sqlite3` connection serves only the thread that opened it.",
        "open it with `sqlite3.connect(..., check_same_thread=False)`; or open it in this cell, if no other uses it.",
    ),
    (
        r"(attached|bound|belongs) to a different (event )?loop",
        f"{_OWN_THREAD}, with its own event loop. A future, task, lock, queue or client that an earlier cell has "
        "made or used belongs to the kernel's loop.",
        "make it in this cell; or `await` it in an earlier cell, and use only its result here.",
    ),
    (
        r"main thread is not in main loop|Calling Tcl from different|GUI .*outside (of )?the main thread",
        f"{_OWN_THREAD}, and windows (Tk, Qt, macOS) can be used only from the main thread.",
        'for Matplotlib, first run `plt.close("all")` and `%matplotlib inline`. Move other calls to a window into a '
        "cell of their own.",
    ),
    (
        r"[Cc]annot switch to a different thread",
        f"{_OWN_THREAD}, and a greenlet (as in gevent, or Playwright's sync API) runs only in the thread that made it.",
        "make it, or the client that uses it, in this cell.",
    ),
    (
        r"(?i)\b(only|must|outside|not)\b.*\bmain thread|main thread only",
        f"{_OWN_THREAD}, and that call works only in the main thread.",
        "move the call into a cell without `%%train`, before or after this one.",
    ),
    (
        r"(?i)\b(created|used|called|accessed)\b.*\b(same|different|another|other|wrong) thread|is unsendable",
        f"{_OWN_THREAD}, and that object serves only the thread that made it.",
        "make it in this cell.",
    ),
]


@dataclass
class Diagnosis:
    """An explanation in three parts."""

    observed: str
    cause: str
    advice: str

    def __str__(self) -> str:
        return f"Observed: {self.observed}\nLikely cause: {self.cause}\nTry: {self.advice}"


@dataclass
class Evidence:
    """What is known of a failure beside its error."""

    workers: list[WorkerReport] = field(default_factory=list)
    memory_kills: int = 0  # by the system, since the run began
    least_memory_left: int | None = None

    @property
    def dead(self) -> list[WorkerReport]:
        return [worker for worker in self.workers if worker.exit_code not in (None, 0)]


def is_in_a_loader(error: BaseException) -> bool:
    text = "".join(traceback.format_exception(error))
    return "dataloader.py" in text or "DataLoader worker" in text


def is_a_broken_link(error: BaseException) -> bool:
    is_of_that_kind = isinstance(error, EOFError | ConnectionError | FileNotFoundError)
    return is_of_that_kind and "multiprocessing" in "".join(traceback.format_exception(error))


def explain(error: BaseException, evidence: Evidence) -> Diagnosis | None:
    text = "".join(traceback.format_exception(error))
    said = _last_line(error)
    in_loader, dead = is_in_a_loader(error), evidence.dead
    lost = " ".join(worker.lost_batch for worker in evidence.workers)
    observed = " ".join([said, *map(str, dead)]) if not dead else "\n".join(map(str, dead))
    return (
        _out_of_memory(error, said)
        or _of_the_thread(error, said)
        or (in_loader and _of_message(f"{error} {error.__cause__} {lost}", observed))
        or (in_loader and dead and _of_death(dead[0], observed, evidence))
        or (in_loader and _of_loader(error, text, said))
        or None
    )


def explain_hang(workers: list[WorkerReport]) -> Diagnosis | None:
    """For a loop that waits for its loader."""
    observed = "\n".join(map(str, workers))
    if lost := " ".join(worker.lost_batch for worker in workers).strip():
        return _of_message(lost, observed) or Diagnosis(
            observed,
            "a worker could not send its batch, and torch waits for that batch for ever.",
            f"return tensors, arrays and plain data from the dataset; or {NO_WORKERS}.",
        )
    if any(worker.is_starting for worker in workers):
        return Diagnosis(
            observed,
            "a worker is slow to start: in `worker_init_fn`, or importing, as each does under spawn.",
            "wait. With `persistent_workers=True` they start once, and not for each pass.",
        )
    if any(worker.batch or worker.stack for worker in workers):
        cause = "the dataset is stuck on an item, at the line above: a slow source, or a lock inherited through fork."
        return Diagnosis(observed, cause, f"{_DOCTOR} names the items that hang.")
    cause = "a batch was lost between a worker and the loop, since no worker is loading anything."
    return Diagnosis(observed, cause, f"{_DOCTOR} tries other worker settings.") if workers else None


def of_a_lost_device(failure: BaseException) -> Diagnosis:
    """For an error after which the GPU refuses all work."""
    said = _text.clip(str(failure).strip().partition("\n")[0], 200)
    late = "The GPU reports late, so the fault may be in a line before the one that is marked"
    if "assert" in said:
        cause = f"an index out of range, such as a label beyond the classes or a token beyond the embedding. {late}."
    else:
        cause = f"a kernel has read or written outside its tensors, or the driver has failed. {late}."
    return Diagnosis(said, cause, "the same batch on the CPU, or `CUDA_LAUNCH_BLOCKING=1`, gives the very line.")


def _out_of_memory(error: BaseException, said: str) -> Diagnosis | None:
    smaller = "a smaller batch, with gradient accumulation to make up for it"
    if re.search(r"(CUDA|HIP|XPU|NPU|MPS backend)( error:)? out of memory", str(error)):
        advice = f"{smaller}; autocast; `torch.no_grad()` round evaluation; `loss.item()` in running sums."
        return Diagnosis(said, "the GPU's memory is full.", advice)
    if isinstance(error, MemoryError) or re.search(r"can't allocate memory|not enough memory|MemoryError", str(error)):
        limit, left, _ = resources.memory_bounds()
        observed = f"{said} ({_text.size(left)} of {_text.size(limit)} is free now.)"
        return Diagnosis(
            observed, "more main memory was asked for than there is.", f"check the shapes on that line; {smaller}."
        )
    return None


def _of_the_thread(error: BaseException, said: str) -> Diagnosis | None:
    text = f"{error}\n{error.__cause__}"
    return next((Diagnosis(said, *rest) for words, *rest in _THREAD_BOUND if re.search(words, text[-2000:])), None)


def _of_message(text: str, observed: str) -> Diagnosis | None:
    sharing = '`torch.multiprocessing.set_sharing_strategy("file_system")`'
    if re.search(r"Too many open files|received 0 items of ancdata", text):
        usage = limits.descriptors()
        return Diagnosis(
            observed + (f" (The limit is {usage.limit:,} descriptors.)" if usage else ""),
            "file descriptors ran out. Each batch from a worker holds one for as long as it is kept.",
            "keep a `.clone()` of a batch's tensor in place of the tensor; close files that the dataset opens; raise "
            f"`ulimit -n` before starting Jupyter; or {sharing}.",
        )
    if "Bad file descriptor" in text:
        return Diagnosis(
            observed,
            "something in the dataset closes a descriptor that it does not own, or closes one twice (as some Pillow "
            "releases do with TIFF files). It hits whichever descriptor the worker opened next, so items "
            "look fine alone.",
            f"{_DOCTOR} finds a setting that cures it. Upgrade the library that reads the files.",
        )
    if re.search(r"shared memory|/torch_.*(No space|unable)|unable to (write|resize).*torch_", text):
        return _shared_memory(observed)
    return None


def _shared_memory(observed: str) -> Diagnosis:
    usage = limits.shared_memory()
    return Diagnosis(
        observed + (f" (/dev/shm holds {_text.size(usage.limit)}.)" if usage else ""),
        "shared memory is full. Workers pass their batches through it.",
        "fewer workers, smaller batches or `prefetch_factor=1`; give a container more with `--shm-size=8g`.",
    )


def _of_death(worker: WorkerReport, observed: str, evidence: Evidence) -> Diagnosis:
    number = -(worker.exit_code or 0)
    if number == getattr(signal, "SIGBUS", None):
        return _shared_memory(observed)
    if number == getattr(signal, "SIGKILL", None):
        left = evidence.least_memory_left
        sign = "No such kill was recorded" + (
            f", and at least {_text.size(left)} was free when measured" if left else ""
        )
        return Diagnosis(
            observed,
            "the system ran out of memory and killed it. It recorded such a kill."
            if evidence.memory_kills
            else f"an out-of-memory kill, or another program's `kill -9`. {sign}, so memory is not proven.",
            "fewer workers, smaller batches or `prefetch_factor=1`. Keep a large index in an array, not "
            "in a Python list.",
        )
    if stacks.is_a_native_fault(-number):
        cause = "a crash in native code that the dataset calls, often on a corrupt file. It is not a lack of memory."
        return Diagnosis(observed, cause, f"{_DOCTOR} names the item.")
    cause = "the dataset ended its own process." if number < 0 else "another program sent that signal."
    return Diagnosis(observed, cause, f"resume; if it happens again, {_DOCTOR} tells whether an item does it.")


def _of_loader(error: BaseException, text: str, said: str) -> Diagnosis | None:
    if re.search(r"[Cc]an't (pickle|get attribute|get local)|cannot pickle|PicklingError", str(error)):
        return cannot_cross(said)
    noted = re.search(rf"{ITEM_NOTE}(.*)\.", str(error))
    item = noted[1] if noted else item_in(error)
    if item is not None:
        is_past_the_end = isinstance(error, IndexError)
        return Diagnosis(
            f"loading item {item}{' in a worker' * bool(noted)} raised {said}",
            "`__len__`, or the sampler, promises more items than there are."
            if is_past_the_end
            else "that item is bad, or the dataset mishandles it.",
            f"look at item {item} of the dataset (the whole one, if you have split it); "
            f"{_DOCTOR} lists every such item.",
        )
    if "collate" in text:
        return Diagnosis(said, "the items of a batch differ in shape or type.", f"{_DOCTOR} names the odd ones.")
    if is_a_broken_link(error):
        cause = "the link to a worker broke: the worker ended, or the dataset closed a descriptor that it does not own."
        return Diagnosis(said, cause, f"{_DOCTOR} finds a setting that cures it.")
    return (
        Diagnosis(said, "the loader failed.", f"{_DOCTOR} looks for the fault.")
        if "DataLoader worker" in str(error)
        else None
    )


def cannot_cross(observed: str) -> Diagnosis:
    return Diagnosis(
        observed,
        "workers are started by spawn, which pickles the dataset, and a lambda, an open file or a class defined in the "
        "notebook does not survive that.",
        'move the dataset and its functions into a .py file and import them; or `multiprocessing_context="fork"` on '
        f"Linux; or {NO_WORKERS}.",
    )


def _last_line(error: BaseException) -> str:
    lines = [line for line in str(error).strip().splitlines() if line.strip() and not line.startswith(ITEM_NOTE)]
    if lines and lines[0].startswith("Caught "):
        return _text.clip(next((line for line in reversed(lines) if re.match(r"[\w.]+(:|$)", line)), lines[-1]), 300)
    return _text.clip(f"{type(error).__name__}: {lines[0] if lines else ''}".rstrip(": "), 300)
