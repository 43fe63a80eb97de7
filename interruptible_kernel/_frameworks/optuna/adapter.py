"""Gives the way back the trials that it had, and keeps the clock of `timeout=`."""

from __future__ import annotations

import contextlib
import datetime
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ..._patches import replace_attribute
from ..._state.objects.views import closed
from ..._tracing.trace import Trace
from ..protocol import Replacement, View
from . import storages

NEEDS = "Study.ask Study.get_trials storages._CachedStorage study._optimize.datetime"
_ASK = "study.ask()"


def views(module: ModuleType) -> dict[type, View]:
    return dict.fromkeys(storages.external_classes(module), storages.view)


def patches(module: ModuleType) -> dict[tuple[type, str], Replacement]:
    return {}


@contextlib.contextmanager
def watching(module: ModuleType, trace: Trace) -> Iterator[None]:
    closed.update([module.Study, module.storages.InMemoryStorage])
    external = storages.ExternalStorages(module, trace)
    calls = _Calls(module, trace, external)
    with contextlib.ExitStack() as undo:
        undo.enter_context(external.watching())
        for name in ("ask", "get_trials"):
            patched = _in_this_thread(getattr(module.Study, name), getattr(calls, name))
            undo.enter_context(replace_attribute(module.Study, name, patched))
        clock = types.SimpleNamespace(datetime=types.SimpleNamespace(now=calls.now))
        undo.enter_context(replace_attribute(module.study._optimize, "datetime", clock))
        yield


def _in_this_thread(original: Callable[..., object], replacement: Replacement) -> Callable[..., object]:
    training = threading.current_thread()

    @functools.wraps(original)
    def patched(*arguments: object, **keywords: object) -> object:
        chosen = functools.partial(replacement, original) if threading.current_thread() is training else original
        return chosen(*arguments, **keywords)

    return patched


class _Calls:
    """What the training thread calls in place of Optuna's own."""

    def __init__(self, module: ModuleType, trace: Trace, external: storages.ExternalStorages) -> None:
        self._module, self._trace, self._external = module, trace, external
        self._training = threading.current_thread()

    def ask(self, original: Callable[..., Any], study: Any, *arguments: object, **keywords: object) -> object:
        """The trial from the checkpoint has its parameters, so that `suggest_float` and the rest only look them up."""
        trace = self._trace
        if trace.replay:
            trial = trace.replay.kept_result(trace.frame, _ASK)
            if not isinstance(trial, self._module.Trial):
                raise RuntimeError("the checkpoint has no trial that this line asked for")
            return trial
        trial = self._external.ask(study, functools.partial(original, study, *arguments, **keywords))
        trace.journal.keep_result(trace.frame, _ASK, trial)
        return trial

    def get_trials(
        self, original: Callable[..., list[object]], study: object, deepcopy: bool = True, states: Any = None
    ) -> list[object]:
        """So that `n_trials=50 - len(study.trials)` comes to the same on the way back."""
        trace, trials = self._trace, original(study, deepcopy, states)
        name = f"study.get_trials(states={states})"
        if not trace.replay:
            trace.journal.keep_result(trace.frame, name, len(trials))
        elif isinstance(count := trace.replay.kept_result(trace.frame, name), int):
            return trials[:count]
        return trials

    def now(self) -> datetime.datetime:
        """`timeout=` counts the time that the run has trained, and not its pauses or the time between two kernels."""
        is_the_runs = threading.current_thread() is self._training
        if is_the_runs and sys._getframe(1).f_code.co_name == "_optimize_sequential":
            return datetime.datetime.min + datetime.timedelta(seconds=self._trace.control.latest.elapsed)
        return datetime.datetime.now()
