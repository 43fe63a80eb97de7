"""One of the processes that `--check` starts: runs the notebook with each training cell cut short."""

from __future__ import annotations

import dataclasses
import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path

from ..._control.cell import Cell
from ..._control.options import Every, Options
from ..._control.runs import Run
from ..._control.status import State
from ..._store.attempts import RunFolder
from . import headless, ipynb

SAVES_AT = (1, 2, 8, 9, 24)  # steps; the last ends the run
RESULTS = "results.json"


@dataclass
class Plan:
    """What one trial process is to do."""

    notebook: str
    folder: str
    seed: int
    sources: dict[str, str]  # by the cell's number, the checkpoint to resume; any other cell starts afresh


@dataclass
class Result:
    """Of one training cell."""

    cell: int
    error: str
    checkpoints: list[tuple[int, str]]
    reasons: list[str]
    metrics: dict[str, list[float]]


class _Trial(headless.Headless):
    """Redirects each run to the trial's folder, and ends it early."""

    plan: Plan
    cell = 0
    run: Run | None = None

    def start(self, cell: Cell, options: Options, *, continues: bool = False) -> Run:
        source = self.plan.sources.get(str(self.cell))
        options = dataclasses.replace(
            options,
            name=f"cell-{self.cell}",
            folder=Path(self.plan.folder),
            mirror="",
            resume=False,
            source=Path(source) if source else None,
            every=Every(None, None, stretches=False),
            keep=len(SAVES_AT) + 1,
            retries=0,
            which="",
            changes=(),
            best=None,
            finds_best=False,
            duration=None,
            pauses_on_nan=False,
            trial=SAVES_AT,
        )
        self.run = super().start(cell, options, continues=continues)
        return self.run


def main(plan: Plan) -> None:
    path = Path(plan.notebook)
    cells = ipynb.code_cells(path)
    last = max(number for number, source in cells.items() if headless.is_a_training_cell(source))
    shell = headless.start_shell(path)
    notebook = _Trial(shell, "", resumes=False)
    notebook.plan = plan
    headless.attach(shell, notebook)
    _seed(plan.seed)
    results = []
    try:
        for number in [number for number in cells if number <= last]:
            notebook.cell, notebook.run = number, None
            outcome = shell.run_cell(cells[number], store_history=True)
            error = outcome.error_before_exec or outcome.error_in_exec
            if result := _result(number, notebook.run, error):
                results.append(result)
            if notebook.is_terminated or (result and result.error):
                break
    finally:
        Path(plan.folder, RESULTS).write_text(json.dumps(list(map(dataclasses.asdict, results))))
        headless.end_workers()


def _result(number: int, run: Run | None, error: object) -> Result | None:
    has_failed = error is not None and not (run and run.state is State.stopped)
    text = f"{type(error).__name__}: {error}" if has_failed else ""
    if run is None:
        return Result(number, text, [], [], {}) if has_failed else None
    attempts = RunFolder(run._control.options.run_folder).attempts()
    saved = [(entry.step, str(attempt.folder / entry.file)) for attempt in attempts for entry in attempt.checkpoints]
    return Result(number, text, saved, run.reasons, run.metrics)


def _seed(seed: int) -> None:
    """So that two processes can be given the same start, or different ones, whether or not the notebook seeds."""
    import torch

    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


if __name__ == "__main__":
    main(Plan(**json.loads(sys.argv[1])))
