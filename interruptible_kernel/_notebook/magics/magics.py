"""`%%train` and `%train`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import traitlets
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class

from ... import _text
from ..._control import options as run_options
from ..._control import runs
from ..._control.advice import resume_line
from ..._control.changes import parse_changes
from ..._control.options import Options
from ..._control.status import State
from ..._errors import BadInput
from ..notebook import Notebook
from . import arguments, disk, doctor_output
from .arguments import Arguments
from .cells import prepare

CELL_FLAGS = {
    "--background": "",
    "--resume": "",
    "--from": "PATH",
    "--set": "lr=1e-4,weight_decay=0",
    "--every": "5m",
    "--keep": "3",
    "--dir": "PATH",
    "--track": "loss,acc",
    "--exclude": "cache,logits",
    "--skip-frozen": "",
    "--stall": "2m",
    "--isolate": "",
    "--retries": "2",
    "--nproc": "2",
}
_KEPT_FLAGS = ("--every", "--keep", "--track", "--exclude", "--skip-frozen", "--stall", "--retries")
_VERB_FLAGS: dict[str, dict[str, str]] = {
    "status": {},
    "list": {"--dir": "PATH"},
    "pause": {},
    "resume": {"--background": ""},
    "stop": {"--force": ""},
    "finish": {},
    "set": {},
    "save": {"--dir": "PATH"},
    "wait": {},
    "load": {"--dir": "PATH"},
    "clean": {"--dir": "PATH"},
    "doctor": {},
}


@magics_class
class TrainMagics(Magics):
    """The two magics, and their `%config` defaults."""

    every = traitlets.CUnicode(
        "", help="The default for --every. Empty: each minute, stretched to cost under 1%.", config=True
    )
    keep = traitlets.Int(2, min=1, help="The default for --keep.", config=True)
    dir = traitlets.CUnicode(run_options.DEFAULT_FOLDER, help="The default for --dir.", config=True)
    track = traitlets.Unicode("", help="The default for --track.", config=True)
    exclude = traitlets.Unicode("", help="The default for --exclude.", config=True)
    stall = traitlets.CUnicode("", help="The default for --stall. Empty: adapts to the run's pace.", config=True)
    isolate = traitlets.Bool(False, help="Whether %%train trains in a child process.", config=True)
    retries = traitlets.Int(0, min=0, help="The default for --retries, with --isolate or --nproc.", config=True)
    start_method = traitlets.Enum(
        ["", "fork", "spawn"], "", help="How child processes start. Empty: by fork where that is safe.", config=True
    )
    background = traitlets.Bool(False, help="Whether %%train returns at once.", config=True)

    def __init__(self, shell: InteractiveShell, notebook: Notebook) -> None:
        super().__init__(shell)
        self._shell, self._notebook = shell, notebook

    def tell_of_crashes(self) -> None:
        self._notebook.crash_notices.tell_of_crashes(self._place(Arguments([], {})))

    @cell_magic("train")  # type: ignore[arg-type]
    def train_cell(self, line: str, cell: str) -> object:
        """Run a training loop so that stopping costs neither the kernel nor the work.

        %%train [NAME] [options]

        --background    return at once; by default the cell waits
        --resume        continue from this run's newest checkpoint
        --from PATH     continue from that checkpoint
        --every N       checkpoint every N steps, or by time (90s, 5m, 1.5h), or off
        --keep N        checkpoints kept for this attempt (2)
        --dir PATH      where runs are kept (train_runs)
        --track a,b     variables to chart
        --exclude a,b   variables to leave out of checkpoints
        --skip-frozen   leave frozen weights out too; the set-up has to load them
        --stall T       report when no step ends for T, or off
        --isolate       train in a child process, so that a crash spares the kernel
        --nproc N       train in N ranks, as torchrun would
        --retries N     with either: after a crash, resume up to N times
        """
        given = arguments.parse(arguments.split(line), "%%train", CELL_FLAGS)
        options = self._options(given)
        with self._notebook.taking_interrupts():
            run = self._notebook.start(prepare(self._shell, line, cell), options)
            return self._wait_unless("--background" in given.flags or self.background, run)

    @line_magic("train")  # type: ignore[arg-type]
    def train_line(self, line: str) -> object:
        """Control a run. NAME defaults to the latest.

        %train status [NAME]                 the panel again
        %train pause | save | wait [NAME]
        %train resume [NAME] [--background]
        %train stop [NAME] [--force]
        %train save [NAME] --dir PATH        save there from now on
        %train list | clean [NAME]           attempts and checkpoints on disk
        %train load [NAME or PATH]           a checkpoint's state into the notebook's objects
        %train doctor [LOADER]               check the machine, or find what is wrong with a loader
        """
        if line.split()[:1] == ["doctor"]:
            self._doctor(line.strip().removeprefix("doctor").strip())
            return None
        verb, *rest = arguments.split(line) or ["status"]
        if verb == "set":
            self._set(line.strip().removeprefix("set"))
            return None
        if verb not in _VERB_FLAGS:
            advice = arguments.suggestion(verb, _VERB_FLAGS, "The verbs are")
            if verb.partition("=")[0] in CELL_FLAGS:
                advice = f"To train, write `%%train {line}`, with two percent signs, on the first line of the cell."
            raise BadInput(f"`%train` has no verb `{verb}`. {advice}")
        handle: Callable[[Arguments], object] = getattr(self, f"_{verb}")
        return handle(arguments.parse(rest, f"%train {verb}", _VERB_FLAGS[verb]))

    @line_magic("%train")  # type: ignore[arg-type]
    def misplaced(self, line: str) -> None:
        """What IPython calls when `%%train` is not on a cell's first line."""
        raise BadInput(
            "`%%train` has to be the very first line of its cell. Move what is above it, comments too, below it."
        )

    def _options(self, given: Arguments) -> Options:
        flags = given.flags
        every = flags.get("--every", self.every)
        source = run_options.parse_path(flags["--from"]) if "--from" in flags else None
        if source and not source.exists():
            shown, listing = _text.clip(_text.path(source), 300), run_options.verb_line("list", self._place(given))
            raise BadInput(f"There is no {shown}. `{listing}` shows the checkpoints on disk.")
        isolate = "--isolate" in flags or self.isolate
        ranks = run_options.parse_count("--nproc", flags["--nproc"], 1, most=1024) if "--nproc" in flags else 0
        if "--set" in flags and not (source or "--resume" in flags):
            raise BadInput("`--set` needs `--resume` or `--from`. For a new run, change the setting in your code.")
        if "--retries" in flags and not (isolate or ranks):
            raise BadInput("`--retries` needs `--isolate` or `--nproc`: a crash in a thread takes the kernel with it.")
        return dataclasses.replace(
            self._place(given),
            isolate=isolate,
            ranks=ranks,
            retries=run_options.parse_count("--retries", flags.get("--retries", str(self.retries)), 0),
            other_flags=tuple(
                flag + f" {_text.argument(flags[flag])}" * bool(CELL_FLAGS[flag])
                for flag in _KEPT_FLAGS
                if flag in flags
            ),
            start_method=self.start_method,
            resume="--resume" in flags,
            source=source,
            changes=parse_changes(flags["--set"]) if "--set" in flags else (),
            skips_frozen="--skip-frozen" in flags,
            every=run_options.parse_every(every) if every else Options.every,
            stall=run_options.parse_stall(stall) if (stall := flags.get("--stall", self.stall)) else None,
            keep=run_options.parse_count("--keep", flags.get("--keep", str(self.keep)), 1),
            track=run_options.parse_variables("--track", flags.get("--track", self.track)),
            exclude=frozenset(run_options.parse_variables("--exclude", flags.get("--exclude", self.exclude))),
        )

    def _place(self, given: Arguments) -> Options:
        file = self._notebook.file()
        name = run_options.check_name(given.words[0]) if given.words else Options.name
        return Options(
            name, run_options.parse_path(given.flags.get("--dir", self.dir)), run_options.notebook_folder(file), file
        )

    def _place_on_disk(self, given: Arguments) -> Options:
        """Where the named or latest run keeps its files, whether or not this kernel ran it."""
        run = runs.find(given.words[0] if given.words else None)
        if run and "--dir" not in given.flags:
            return run._control.options
        place = self._place(given)
        return place if given.words else dataclasses.replace(place, name=disk.latest_name(place))

    def _run(self, given: Arguments) -> runs.Run:
        name = given.words[0] if given.words else None
        if runs.find(name) is None and disk.has_checkpoint(place := self._place_on_disk(given)):
            raise BadInput(
                f"`{place.name}` has not run in this kernel, but has a checkpoint on disk. Run your set-up cells, then "
                f"the training cell with `{resume_line(place)}`."
            )
        return runs.get(name)

    def _live_run(self, given: Arguments, verb: str) -> runs.Run | None:
        run = self._run(given)
        if not run.state._is_live:
            saved = f" Its last checkpoint is {run._control.checkpoint}." if run.checkpoint else ""
            print(f"`{run._control.options.name}` has {run.state}, so there is nothing to {verb}.{saved}")
        return run if run.state._is_live else None

    def _status(self, given: Arguments) -> None:
        if given.words or runs.find(None):
            self._notebook.show(self._run(given))
        else:
            print(
                "No run has started in this kernel. Put `%%train` above your loop; `%train list` shows what is on disk."
            )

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
        if (run := self._live_run(given, "finish")) is None:
            return None
        with self._notebook.taking_interrupts():
            self._notebook.finish(run)
            return self._notebook.wait(run, is_by_verb=True)

    def _set(self, line: str) -> None:
        name, settings = arguments.name_and_settings(line)
        changes = parse_changes(settings)
        run = self._run(Arguments([name] * bool(name), {}))
        if not run.state._is_live:
            line = f"{resume_line(run._control.options)} --set {','.join(map(str, changes))}"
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
            doctor_output.examine(expression, self._notebook.namespace)
        else:
            print(
                doctor_output.machine(
                    run_options.parse_path(self.dir),
                    has_kernel=hasattr(self.shell, "kernel"),
                    has_buttons=self._notebook.has_buttons,
                )
            )

    def _list(self, given: Arguments) -> None:
        print(disk.listing(self._place_on_disk(given), given.words[0] if given.words else None))

    def _clean(self, given: Arguments) -> None:
        print(disk.clean(self._place_on_disk(given)))

    def _load(self, given: Arguments) -> None:
        word = given.words[0] if given.words else ""
        is_path = any(mark in word for mark in "/\\") or word.endswith(".pt")
        if (live := runs.live()) and live.state is State.running:
            raise BadInput("A run is training these objects right now. Pause or stop it first: `%train pause`.")
        print(
            disk.load(
                run_options.parse_path(word) if is_path else self._place_on_disk(given).run_folder,
                self._notebook.namespace,
            )
        )
