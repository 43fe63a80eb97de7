"""What has been released keeps working. A name may be added here, and none may ever be taken away."""

import inspect
import pkgutil
import subprocess
import sys

import pytest

import interruptible_kernel as ik
from interruptible_kernel._control.runs import Run
from interruptible_kernel._control.status import State
from interruptible_kernel._notebook.magics import magics

pytestmark = pytest.mark.core


def public(owner):
    return {name for name in vars(owner) if not name.startswith("_")}


def parameters(function):
    kinds = {inspect.Parameter.VAR_KEYWORD: "**", inspect.Parameter.KEYWORD_ONLY: "*, "}
    found = inspect.signature(function).parameters.values()
    return [
        "**"
        if one.kind is one.VAR_KEYWORD
        else kinds.get(one.kind, "") + one.name + ("" if one.default is one.empty else f"={one.default}")
        for one in found
    ]


def test_the_package():
    assert sorted(ik.__all__) == ["TrainingError", "attempts", "get", "load", "log"]
    assert public(ik) == {*ik.__all__, "load_ipython_extension", "unload_ipython_extension"}
    assert [module.name for module in pkgutil.iter_modules(ik.__path__) if not module.name.startswith("_")] == []
    assert [parameters(function) for function in (ik.get, ik.load, ik.log)] == [["name=None"], ["path"], ["**"]]
    assert parameters(ik.attempts) == ["name=None"]
    assert issubclass(ik.TrainingError, Exception)


def test_a_run():
    methods = {name: parameters(member)[1:] for name in public(Run) if callable(member := getattr(Run, name))}
    assert methods == {**{name: [] for name in ("pause", "resume", "save", "stop", "finish")}, "wait": ["timeout=None"]}
    assert public(Run) - methods.keys() == {
        *["state", "step", "metrics", "error", "checkpoint", "best", "verdict", "reasons"]
    }
    assert list(State) == ["running", "paused", "stopped", "finished", "failed"]


def test_the_flags_and_verbs():
    def described(flags):
        return " ".join(sorted(flag + "=" * bool(example) for flag, example in flags.items()))

    assert described(magics.CELL_FLAGS) == (
        "--background --best= --dir= --every= --exclude= --for= --from= --isolate --keep= --mirror= --nproc= --on-nan= "
        "--resume --retries= --set= --skip-frozen --stall= --track="
    )
    assert {verb: described(flags) for verb, flags in magics._VERB_FLAGS.items()} == {
        **dict.fromkeys(["pause", "wait", "doctor", "finish", "set", "help"], ""),
        **dict.fromkeys(["status", "list", "compare"], "--dir= --mirror="),
        "save": "--dir=",
        "load": "--dir= --exclude= --mirror= --only=",
        "clean": "--dir= --dry-run --mirror=",
        "rewind": "--background --set=",
        "resume": "--background",
        "stop": "--force",
    }


def test_the_config_names_and_their_defaults():
    defaults = {name: trait.default() for name, trait in magics.TrainMagics.class_traits(config=True).items()}
    assert defaults == {
        **dict.fromkeys(["every", "track", "exclude", "stall", "start_method", "best", "disk_budget", "mirror"], ""),
        "keep": None,
        "on_nan": "warn",
        "dir": "train_runs",
        "retries": 0,
        "isolate": False,
        "background": False,
    }


def test_the_command_line():
    usage = subprocess.check_output([sys.executable, "-m", "interruptible_kernel", "--help"], text=True)
    assert "[--resume | --check] NOTEBOOK.ipynb" in " ".join(usage.split())


def test_loading_the_extension_imports_no_torch():
    code = "import sys, IPython; IPython.InteractiveShell.instance().run_line_magic('load_ext', 'interruptible_kernel')"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)
