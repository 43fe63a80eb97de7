"""Tells the user when another cell touches what a live run depends on."""

from __future__ import annotations

import ast
import contextlib
import random
import sys
from types import FrameType
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ... import _text
from ..._control import runs
from ..._control.runner import Runner
from ..._control.status import State
from ..._owner import is_user_file
from ..._source.sites import Scope, dotted, last_name, walk_scope

# Watching slows a cell down, so only its start is watched.
_MOST_EVENTS = 300_000
_TORCH_DRAWS = frozenset(
    """rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial poisson dropout
    manual_seed seed set_state uniform_ normal_ random_ bernoulli_ exponential_""".split()  # noqa: SIM905
)
_NUMPY_OBJECTS = frozenset({"default_rng", "RandomState", "Generator", "get_state"})


class InterferenceWatch:
    """Looks at each cell that runs beside a live run, in the main thread."""

    def __init__(self, shell: InteractiveShell, undo: contextlib.ExitStack) -> None:
        self._shell = shell
        self._runner: Runner | None = None
        self._before: dict[str, int] = {}
        self._was_running = self._has_drawn = False
        self._events = self._step = 0
        for event, callback in (("pre_run_cell", self._begin), ("post_run_cell", self.end)):
            shell.events.register(event, callback)
            undo.callback(shell.events.unregister, event, callback)

    def stop_watching(self) -> None:
        if sys.getprofile() == self._watch:
            sys.setprofile(None)

    def _begin(self, info: Any) -> None:
        run = runs.live()
        self._runner = run._runner if run and run._runner.thread else None
        if self._runner is None:
            return
        self._source, namespace = info.raw_cell, self._shell.user_ns
        self._before = {name: id(namespace.get(name)) for name in self._runner.variables_in_use()}
        self._was_running, self._has_drawn, self._events = self._runner.control.state is State.running, False, 0
        self._step = self._runner.control.step
        is_being_raised_in = self._runner.control.wanted or self._runner.control.has_an_error_coming
        if self._was_running and not is_being_raised_in and sys.getprofile() is None:
            sys.setprofile(self._watch)

    def end(self, result: object = None) -> None:
        self.stop_watching()
        runner, self._runner = self._runner, None
        if (
            runner is None
            or not (control := runner.control).state._is_live
            or self._source.lstrip().startswith("%%train")
        ):
            return
        name, in_use = f"`{control.options.name}`", runner.variables_in_use()
        bound, switched = self._effects_of_the_cell()
        changed = {key for key, identity in self._before.items() if id(self._shell.user_ns.get(key)) != identity}
        if control.step != self._step and not self._was_running:
            changed &= bound  # the cell resumed the run, which has assigned the rest
        if self._was_running:
            rebound = sorted(key for key in bound & in_use.keys() if key in changed or in_use[key])
            touched = [f"rebound {_text.names(rebound)}"] * bool(rebound) + ["drew random numbers"] * self._has_drawn
            touched += [f"switched the mode of {_text.names(sorted(switched & in_use.keys()))}"] * bool(
                switched & in_use.keys()
            )
            if touched:
                _warn(
                    f"This cell {' and '.join(touched)} beside the background run {name}, which shares "
                    "them: its result "
                    "may now differ from an undisturbed run's. To work safely, `%train pause` first."
                )
        elif control.state is State.paused and self._source.lstrip().startswith("%train load"):
            _warn(
                f"The paused run {name} keeps its place in the loop. To train on from that checkpoint, use `%train "
                "rewind`."
            )
        elif control.state is State.paused and changed:
            effects = _text.bullets(runner.explain_rebinding(sorted(changed)))
            _warn(f"This cell rebound {_text.names(sorted(changed))}, which the paused run {name} uses:{effects}")

    def _effects_of_the_cell(self) -> tuple[set[str], set[str]]:
        try:
            tree = ast.parse(self._shell.transform_cell(self._source))
        except (SyntaxError, ValueError):
            return set(), set()
        sites = [
            site for site in Scope("", tree.body, tree).sites if not site.comprehension and "Import" not in site.kind
        ]
        calls = [
            node
            for node in walk_scope(tree.body)
            if isinstance(node, ast.Call) and last_name(node.func) in ("eval", "train")
        ]
        bound = {name for site in sites if site.parent is None for name in site.all_binds}
        return bound, {dotted(call.func).partition(".")[0] for call in calls if "." in dotted(call.func)}

    def _watch(self, frame: FrameType, event: str, called: object) -> None:
        self._events += 1
        if event == "c_call":
            self._has_drawn = _is_a_draw(called, frame)
        elif (
            event == "call" and "random" in (names := frame.f_code.co_names) and is_user_file(frame.f_code.co_filename)
        ):
            # NumPy's compiled functions give no events, so the code that calls them is read instead.
            uses_numpy = any(
                getattr(frame.f_globals.get(name), "__name__", "") == "numpy"
                for name in ("np", "numpy")
                if name in names
            )
            self._has_drawn = uses_numpy and not _NUMPY_OBJECTS.intersection(names)
        if self._has_drawn or self._events > _MOST_EVENTS:
            sys.setprofile(None)


def _is_a_draw(called: object, frame: FrameType) -> bool:
    name, owner = getattr(called, "__name__", ""), getattr(called, "__self__", None)
    if owner is random.random.__self__:  # type: ignore[attr-defined]
        return name != "getstate"
    if name not in _TORCH_DRAWS or "generator" in frame.f_code.co_consts or ("generator",) in frame.f_code.co_consts:
        return name in _TORCH_DRAWS and frame.f_locals.get("generator", 0) is None
    if type(owner).__name__ == "Generator":
        return bool(owner is getattr(sys.modules.get("torch"), "default_generator", None))
    is_torch = str(getattr(called, "__module__", None) or type(owner).__module__).startswith("torch")
    return is_torch and (name != "dropout" or bool(frame.f_locals.get("training", True)))


def _warn(text: str) -> None:
    print(text, file=sys.stderr)
