"""`python -m interruptible_kernel NOTEBOOK.ipynb --check`: proves a resume of the user's own notebook.

One process trains a little and leaves checkpoints on its way. A second, seeded differently, resumes one of them. If
the two end apart, the resume is repeated: two resumes that agree with each other show that the difference is the
resume's. If they do not agree, the undisturbed run is repeated, which shows whether anything is repeatable at all.
"""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ... import _text
from ..._checkpoint.reading import Checkpoint
from ..._errors import BadInput
from ..._state.checksum import checksum
from ..._state.graph.compare import Comparison
from ..._state.settings import same
from ..._state.walk import variable_of
from . import headless, ipynb
from .trial import RESULTS, Plan, Result

AGREES, DIFFERS = 0, 1
_RANDOM = "the random state"


@dataclass
class Difference:
    """Where two trials differ."""

    loss: str = ""  # the first that differs
    paths: dict[str, int] = field(default_factory=dict)  # each part of the state, and the step at which it was seen to
    in_training: bool = False  # in a loss, a model, an optimizer or the random state

    def __str__(self) -> str:
        step = min(self.paths.values(), default=0)
        first = [path for path in self.paths if self.paths[path] == step]
        names = _text.names([path for path in first if path != _RANDOM], 6)
        state = " and ".join(filter(None, [_RANDOM * (_RANDOM in first), names]))
        return _text.bullets(filter(None, [self.loss, state and f"by step {step:,}: {state}"]))


class _Trials:
    """Runs each kind of trial once, when it is first asked for."""

    def __init__(self, notebook: Path, folder: Path) -> None:
        self._notebook, self._folder = notebook, folder
        self._done: dict[str, dict[int, Result]] = {}

    def undisturbed(self, *, again: bool = False) -> dict[int, Result]:
        return self._run("Training a little" + " again" * again, 0, {})

    def resumed(self, *, again: bool = False) -> dict[int, Result]:
        sources = {str(cell): start[1] for cell, result in self.undisturbed().items() if (start := _start_of(result))}
        return self._run("Resuming in a new process" + " again" * again, 1, sources)

    def _run(self, name: str, seed: int, sources: dict[str, str]) -> dict[int, Result]:
        if name not in self._done:
            print(f"{name} ...", flush=True)
            folder = Path(tempfile.mkdtemp(dir=self._folder))
            plan = json.dumps(dataclasses.asdict(Plan(str(self._notebook), str(folder), seed, sources)))
            process = subprocess.run(
                [sys.executable, "-m", f"{__package__}.trial", plan],
                env={"PYTHONHASHSEED": str(seed), **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
            if not (folder / RESULTS).exists():
                last_lines = "\n".join(process.stdout.splitlines()[-15:])
                raise ChildProcessError(f"The process died with the exit code {process.returncode}.\n{last_lines}")
            self._done[name] = {one["cell"]: Result(**one) for one in json.loads((folder / RESULTS).read_text())}
        return self._done[name]


def run(path: Path) -> int:
    try:
        cells = [number for number, source in ipynb.code_cells(path).items() if headless.is_a_training_cell(source)]
        if not cells:
            raise BadInput(f"{path} has no cell that begins with `%%train`, so there is nothing to check.")
    except BadInput as error:
        print(error, file=sys.stderr)
        return headless.REFUSED
    # Beside the notebook, since /tmp is often too small for a model.
    near = path.absolute().parent if os.access(path.absolute().parent, os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix=".train-check-", dir=near) as folder:
        trials = _Trials(path.absolute(), Path(folder))
        try:
            verdicts = [_judge(cell, trials) for cell in cells]
        except ChildProcessError as error:
            print(error)
            return DIFFERS
        except KeyboardInterrupt:
            return headless.STOPPED
    for cell, (_, text) in zip(cells, verdicts, strict=True):
        print(f"Cell {cell}: {text}")
    return AGREES if all(agrees for agrees, _ in verdicts) else DIFFERS


def _judge(cell: int, trials: _Trials) -> tuple[bool, str]:
    if problem := _failure(cell, trials.undisturbed()):
        return False, f"not checked. {problem}"
    first = trials.undisturbed()[cell]
    if (start := _start_of(first)) is None:
        return False, "not checked. It took fewer than two steps that %%train can see, so there is nothing to resume."
    if problem := _failure(cell, trials.resumed()):
        return False, f"the resume from step {start[0]:,} failed. {problem}"
    second = trials.resumed()[cell]
    announced = f"\nThe resume is announced as approximate:{_text.bullets(second.reasons)}" if second.reasons else ""
    agreement = f"resumed at step {start[0]:,}, it agrees bit for bit at step {first.checkpoints[-1][0]:,}."
    difference = _compare(first, second)
    if not (difference.loss or difference.paths):
        return True, agreement + announced
    noise = _compare(second, trials.resumed(again=True).get(cell, second))
    varying = {variable_of(path) for path in noise.paths}
    if not difference.in_training and {variable_of(path) for path in difference.paths} <= varying:
        names = _text.names(sorted({variable_of(path) for path in difference.paths}))
        return True, f"{agreement} Not compared, because they differ in every run, as timers do: {names}.{announced}"
    if noise.in_training and (own := _compare(first, trials.undisturbed(again=True).get(cell, first))).in_training:
        return False, (
            f"the run is not deterministic, so a resume cannot be checked. Two undisturbed runs differ:{own}\n"
            "Try torch.use_deterministic_algorithms(True), and give every generator a seed."
        )
    hint = "\nLook for state that the cell cannot reach: in a library's module, another process or a file."
    return (
        False,
        f"the resume from step {start[0]:,} differs, though the run is repeatable:{difference}{announced or hint}",
    )


def _failure(cell: int, results: dict[int, Result]) -> str:
    failed = next((result for result in results.values() if result.error and result.cell <= cell), None)
    if failed:
        return f"{'It' if failed.cell == cell else f'Cell {failed.cell}'} raised {failed.error}"
    return "" if cell in results and results[cell].checkpoints else "It left no checkpoint."


def _start_of(result: Result) -> tuple[int, str] | None:
    """A checkpoint with steps before it and after it; where it can be, the one with another just after."""
    earlier = [saved for saved in result.checkpoints[:-1] if saved[0] < result.checkpoints[-1][0]]
    return earlier[(len(earlier) - 1) // 2 * 2] if earlier else None


def _compare(first: Result, second: Result) -> Difference:
    difference = Difference(_first_other_loss(first.metrics, second.metrics))
    difference.in_training = bool(difference.loss)
    others = dict(second.checkpoints)
    for step, path in first.checkpoints:
        if step in others:
            _compare_files(Checkpoint.read(Path(path)), Checkpoint.read(Path(others[step])), difference)
    if not second.checkpoints or first.checkpoints[-1][0] != second.checkpoints[-1][0]:
        difference.loss, difference.in_training = difference.loss or "they end at different steps", True
    return difference


def _compare_files(first: Checkpoint, second: Checkpoint, difference: Difference) -> None:
    one, other = first.saved_state, second.saved_state
    comparison, paths = Comparison(one.graph, other.graph), []
    states, other_states = one.states(one.record.random), other.states(other.record.random)
    if any(other_states.get(name, state) != state for name, state in states.items()):
        paths.append(_RANDOM)
    for frame, other_frame in zip(one.record.frames, other.record.frames, strict=False):
        for name in [name for name in frame.variables if name in other_frame.variables]:
            paths += comparison.differences(frame.variables[name], other_frame.variables[name], name)
    learners = {name: state for name, state in first.contents["objects"].items() if name in second.contents["objects"]}
    has_other_weights = any(
        checksum(state) != checksum(second.contents["objects"][name]) for name, state in learners.items()
    )
    difference.in_training |= _RANDOM in paths or has_other_weights
    for path in paths:
        difference.paths.setdefault(path, first.step)


def _first_other_loss(first: dict[str, list[float]], second: dict[str, list[float]]) -> str:
    rows = {step: place for place, step in enumerate(second["step"])}
    for place, step in enumerate(first["step"]):
        for name in [name for name in first if "loss" in name.lower() and name in second and step in rows]:
            one, other = first[name][place], second[name][rows[step]]
            if not same(one, other):
                return f"at step {step:,}: `{name}` is {one!r} in one and {other!r} in the other"
    return ""
