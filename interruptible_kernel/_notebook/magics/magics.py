"""`%%train` and `%train`."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import cell_magic, line_magic, magics_class
from IPython.display import display

from ... import _text
from ..._attempts import selection
from ..._control import options as run_options
from ..._control import runs
from ..._control.advice import resume_line
from ..._control.changes import parse_changes
from ..._control.goal import goal_of
from ..._control.status import State
from ..._errors import BadInput
from ..._store.attempts import DELETED
from ..notebook import Notebook
from ..panel import from_disk
from . import arguments, disk, doctor_output
from .arguments import Arguments
from .cells import prepare
from .flags import CELL_FLAGS, Defaults, options_of
from .places import Places

_PLACES = {flag: CELL_FLAGS[flag] for flag in ("--dir", "--mirror")}
_VERB_FLAGS: dict[str, dict[str, str]] = {
    "status": _PLACES,
    "compare": _PLACES,
    "list": _PLACES,
    "pause": {},
    "resume": {"--background": ""},
    "stop": {"--force": ""},
    "finish": {},
    "set": {},
    "save": {"--dir": "PATH"},
    "wait": {},
    "rewind": {"--set": CELL_FLAGS["--set"], "--background": ""},
    "load": _PLACES | {"--only": "model,opt", "--exclude": "results,history"},
    "clean": _PLACES | {"--dry-run": ""},
    "doctor": {},
    "help": {},
}
_MOST_WORDS = {"load": 2, "rewind": 2, "compare": 1000}


@magics_class
class TrainMagics(Defaults):
    """The two magics."""

    def __init__(self, shell: InteractiveShell, notebook: Notebook) -> None:
        super().__init__(shell)
        self._shell, self._notebook, self._places = shell, notebook, Places(notebook, self)
        self._loaded: set[Path] = set()  # by `%train load`, so `clean` leaves them

    def tell_of_crashes(self) -> None:
        self._notebook.crash_notices.tell_of_crashes(self._places.named(Arguments([], {})))

    def run_folders(self) -> list[Path]:
        return list(self._places.folders(Arguments([], {})).values())

    @cell_magic("train")  # type: ignore[arg-type]
    def train_cell(self, line: str, cell: str) -> object:
        """Run a training loop so that stopping costs neither the kernel nor the work.

        %%train [NAME] [options]

        --background    return at once; by default the cell waits
        --resume        continue from this cell's newest checkpoint
        --from WHICH    continue from a checkpoint: best, a step, attempt-2, or a path
        --set lr=1e-4   with either: optimizer settings from here on
        --best METRIC   keep the checkpoint at which it was best; min:NAME, max:NAME or off
        --for T         stop, with a checkpoint, after T (90s, 20m, 1.5h)
        --on-nan pause  pause when the loss is not finite; by default only warn
        --every N       checkpoint every N steps, by epochs (1epoch), by time (90s, 5m), or off
        --keep N        keep only the newest N checkpoints, or all; by default older ones are thinned out
        --dir PATH      where runs are kept (train_runs)
        --mirror URL    also keep the run in a bucket or a mounted folder, where --resume looks too
        --track a,b     variables to chart
        --exclude a,b   variables to leave out of checkpoints
        --skip-frozen   leave frozen weights out too; the set-up has to load them
        --stall T       report when no step ends for T, or off
        --isolate       train in a child process, so that a crash spares the kernel
        --nproc N       train in N ranks, as torchrun would
        --retries N     with either: after a crash, resume up to N times
        """
        given = arguments.parse(arguments.split(line), "%%train", CELL_FLAGS)
        place = self._places.with_its_mirror(given)
        # All but `--best`, whose name is first looked for in the cell.
        options_of(Arguments(given.words, given.flags | {"--best": "off"}), self, place)
        with self._notebook.taking_interrupts():
            prepared = prepare(self._shell, line, cell)
            if (best := given.flags.get("--best", "off")).lower() != "off":
                from ..._steering.metric_names import check_metric  # which imports torch

                check_metric(goal.metric if (goal := goal_of(best)) else best, prepared.tree, self._notebook.namespace)
            run = self._notebook.start(prepared, options_of(given, self, place))
            return self._wait_unless("--background" in given.flags or self.background, run)

    @line_magic("train")  # type: ignore[arg-type]
    def train_line(self, line: str) -> object:
        """Control a run. NAME defaults to the latest.

        %train status [NAME]                 the panel again, also after a restart
        %train pause | save | wait [NAME]
        %train resume [NAME] [--background]
        %train finish [NAME]                 end the training here, and run the rest of its cell
        %train stop [NAME] [--force]
        %train set [NAME] lr=1e-4            change an optimizer's setting from the next step
        %train rewind [NAME] [WHICH] [--set lr=1e-4] [--background]
                                             go back to best, a step or attempt-2; by default, one checkpoint
        %train save [NAME] --dir PATH        save there from now on
        %train list [NAME]                   attempts, with their metrics, settings and checkpoints
        %train compare [NAME ...]            attempts' curves on common axes
        %train load [NAME] [WHICH] [--only a,b] [--exclude a,b]
                                             a checkpoint's state into the notebook's objects
        %train clean [NAME] [--dry-run]      delete earlier attempts
        %train doctor [LOADER]               check the machine, or find what is wrong with a loader

        status, list, compare, load and clean also take --dir PATH and --mirror URL.
        """
        if line.split()[:1] == ["doctor"]:
            self._doctor(line.strip().removeprefix("doctor").strip())
            return None
        verb, *rest = arguments.split(line) or ["status"]
        verb = "help" if verb in ("--help", "-h", "?") else verb
        if verb == "set":
            self._set(line.strip().removeprefix("set"))
            return None
        if verb not in _VERB_FLAGS:
            advice = arguments.suggestion(verb, _VERB_FLAGS, "The verbs are")
            if verb.partition("=")[0] in CELL_FLAGS:
                advice = f"To train, write `%%train {line}`, with two percent signs, on the first line of the cell."
            raise BadInput(f"`%train` has no verb `{verb}`. {advice}")
        handle: Callable[[Arguments], object] = getattr(self, f"_{verb}")
        given = arguments.parse(rest, f"%train {verb}", _VERB_FLAGS[verb], _MOST_WORDS.get(verb, 1))
        is_in_this_kernel = verb == "status" and not given.flags and runs.find(next(iter(given.words), None))
        if "--mirror" in _VERB_FLAGS[verb] and not is_in_this_kernel:
            self._places.look_in_the_mirror(given)
        return handle(given)

    @line_magic("%train")  # type: ignore[arg-type]
    def misplaced(self, line: str) -> None:
        """What IPython calls when `%%train` is not on a cell's first line."""
        raise BadInput(
            "`%%train` has to be the very first line of its cell. Move what is above it, comments too, below it."
        )

    def _run(self, given: Arguments, flag: str = "--resume") -> runs.Run:
        name = given.words[0] if given.words else None
        if runs.find(name) is None and (found := self._places.on_disk(given)).current:
            raise BadInput(
                f"`{found.place.name}` has not run in this kernel, but has a checkpoint on disk. Run your set-up "
                "cells, "
                f"then the training cell with `{resume_line(found.place).replace('--resume', flag)}`."
            )
        return runs.get(name)

    def _live_run(self, given: Arguments, verb: str) -> runs.Run | None:
        run = self._run(given)
        if not run.state._is_live:
            saved = f" Its last checkpoint is {run._control.checkpoint}." if run.checkpoint else ""
            print(f"`{run._control.options.name}` has {run.state}, so there is nothing to {verb}.{saved}")
        return run if run.state._is_live else None

    def _status(self, given: Arguments) -> None:
        if "--dir" not in given.flags and (run := runs.find(given.words[0] if given.words else None)):
            self._notebook.show(run)
        elif (found := self._places.on_disk(given)).attempts:
            shown = max(found.attempts, key=lambda one: one.last.time if one.last else one.about.started)
            display(from_disk.status(found.attempts, shown), raw=True)
            if text := from_disk.what_next(found.attempts, shown, found.place):
                print(text)
        elif given.words:
            raise self._places.no_such_run(given.words[0], given)
        else:
            print("No run has started in this kernel, and none is on disk. Put `%%train` above your loop.")

    def _compare(self, given: Arguments) -> None:
        folders = self._places.folders(given)
        if unknown := [name for name in given.words if name not in folders]:
            raise self._places.no_such_run(unknown[0], given)
        attempts = [] if given.words else self._places.on_disk(given).attempts
        if len(attempts) < 2:
            attempts = [
                one for name in dict.fromkeys(given.words or folders) for one in disk.attempts_in(folders[name])
            ]
        if attempts:
            display(from_disk.comparison(attempts), raw=True)
        else:
            print("There are no attempts on disk to compare.")

    def _help(self, given: Arguments) -> None:
        print(inspect.getdoc(self.train_cell), inspect.getdoc(self.train_line), sep="\n\n")

    def _pause(self, given: Arguments) -> None:
        if run := self._live_run(given, "pause"):
            self._notebook.request(run, run.pause)

    def _stop(self, given: Arguments) -> None:
        if self._run(given).error:
            self._notebook.drop_failure(self._run(given))
            print("Dropped the failed run's traceback, and the tensors that it kept.")
        elif run := self._live_run(given, "stop"):
            self._notebook.request(run, (lambda: self._notebook.force(run)) if "--force" in given.flags else run.stop)

    def _finish(self, given: Arguments) -> object:
        run = self._run(given)
        is_stopped = run.state is State.stopped and run.checkpoint is not None
        if not (is_stopped or self._live_run(given, "finish")):
            return None
        with self._notebook.taking_interrupts():
            if is_stopped:
                self._notebook.resume_to_finish(run)
            else:
                self._notebook.finish(run)
            return self._notebook.wait(run, is_by_verb=True)

    def _set(self, line: str) -> None:
        name, settings = arguments.name_and_settings(line)
        changes = parse_changes(settings)
        run = self._run(Arguments([name] * bool(name), {}))
        if not run.state._is_live:
            line = (
                f"{resume_line(run._control.options) if run.state is not State.finished else '%train rewind STEP'} "
                f"--set {','.join(map(str, changes))}"
            )
            raise BadInput(f"`{run._control.options.name}` has {run.state}. To go on with that setting: `{line}`.")
        print(run._set(changes))

    def _save(self, given: Arguments) -> None:
        folder = run_options.parse_path(given.flags["--dir"]) if "--dir" in given.flags else None
        if half_step := self._run(given)._control.half_step:
            print(half_step.write(folder)[1])
        elif run := self._live_run(given, "save"):
            run._save(folder)
            print(f"Saved {run._control.checkpoint}.")

    def _resume(self, given: Arguments) -> object:
        run = self._run(given)
        if run.state is State.finished:
            print(
                f"`{run._control.options.name}` has finished. To train more, make its loop longer and add `--resume`."
            )
            return None
        with self._notebook.taking_interrupts():
            self._notebook.resume(run)
            return self._wait_unless("--background" in given.flags, run)

    def _wait_unless(self, in_background: bool, run: runs.Run) -> object:
        return None if in_background and self._notebook.goes_on_in_the_background() else self._notebook.wait(run)

    def _wait(self, given: Arguments) -> object:
        with self._notebook.taking_interrupts():
            return self._notebook.wait(self._run(given), is_by_verb=True)

    def _doctor(self, expression: str) -> None:
        if expression:
            doctor_output.examine(expression, self._notebook.namespace, self.start_method)
        else:
            print(
                doctor_output.machine(
                    run_options.parse_path(self.dir),
                    has_kernel=hasattr(self.shell, "kernel"),
                    has_buttons=self._notebook.has_buttons,
                )
            )

    def _rewind(self, given: Arguments) -> object:
        changes = parse_changes(given.flags["--set"]) if "--set" in given.flags else ()
        given, which = self._places.without_which(given)
        run = self._run(
            given, f"--from {_text.argument(which or 'STEP')}" + f" --set {given.flags.get('--set')}" * bool(changes)
        )
        found = self._places.on_disk(given)
        source = self._places.existing_path(which)
        if source is None:
            attempts, current = found.attempts, found.current
            chosen = (
                selection.named(which, attempts, current) if which else selection.before(run.step, attempts, current)
            )
            chosen.attempt.pin(chosen.entry)  # the stop's own checkpoint must not push it out
            source = chosen.path
        with self._notebook.taking_interrupts(), self._notebook.undoing_a_refusal(run):
            self._notebook.rewind(run, source, changes)
            return self._wait_unless("--background" in given.flags, run)

    def _list(self, given: Arguments) -> None:
        place = self._places.on_disk(given).place
        print(disk.listing(self._places.filing(place), place, given.words[0] if given.words else None))

    def _clean(self, given: Arguments) -> None:
        found = self._places.on_disk(given)
        if found.folder:
            print(disk.clean(found.folder, self._loaded, is_dry_run="--dry-run" in given.flags))
            mirror = found.place.mirror or self._places.with_its_mirror(given).mirror
            if mirror and any(found.folder.glob(f"{DELETED}*")):
                print(disk.clean_the_mirror(dataclasses.replace(found.place, mirror=mirror)))
        else:
            print(
                f"There is nothing of `{found.place.name}` in {_text.path(found.place.run_folder.parent)} from this "
                "notebook."
            )

    def _load(self, given: Arguments) -> None:
        if (live := runs.live()) and live.state is State.running:
            raise BadInput("A run is training these objects right now. Pause or stop it first: `%train pause`.")
        only, excluded = (
            run_options.parse_variables(flag, given.flags.get(flag, "")) for flag in ("--only", "--exclude")
        )
        given, which = self._places.without_which(given)
        path, more = self._places.existing_path(which), ""
        if path is None:
            found = self._places.on_disk(given)
            if not (found.folder and found.current):
                raise self._places.no_such_run(found.place.name, given)
            path = found.current.folder if runs.find(found.place.name) and found.current.last else found.folder
            if which:
                chosen = selection.named(which, found.attempts, found.current)
                path = chosen.path
                more = (
                    f"\n{disk.about_the_best(chosen, found.attempts, found.current)}" if which.lower() == "best" else ""
                )
        loaded, text = disk.load(path, self._notebook.namespace, only, excluded)
        self._loaded.add(loaded)
        print(text + more)
