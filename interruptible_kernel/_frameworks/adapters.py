"""Applies the adapters of the frameworks in use, for the length of a run."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import sys
import threading
from collections.abc import Iterator

from .. import _log
from .._patches import replace_attribute
from .._state.objects import kinds, views
from .._tracing.tracer import Tracer
from . import library_steps, unknown
from .fit import Fit
from .protocol import Adapter, Replacement

# The module whose import shows that a framework is in use, and its adapter.
_ADAPTERS = {
    "fastai.learner": "fastai",
    "lightning.pytorch": "lightning.adapter",
    "pytorch_lightning": "lightning.adapter",
    "transformers.trainer": "transformers.adapter",
    "keras.src.backend.torch.trainer": "keras",
    "accelerate.accelerator": "accelerate",
    "optuna": "optuna.adapter",
}


def describe_objects() -> dict[str, Adapter]:
    """Teach the state's encoder the objects of the frameworks in use. Return the adapters that fit."""
    usable: dict[str, Adapter] = {}
    for name in _ADAPTERS.keys() & sys.modules.keys():
        adapter: Adapter = importlib.import_module(f".{_ADAPTERS[name]}", __package__)
        with _log.ignoring(AttributeError, f"checking the version of {name}"):
            operator.attrgetter(*adapter.NEEDS.split())(sys.modules[name])
            if not (known := adapter.views(sys.modules[name])).keys() <= views.by_class.keys():
                views.by_class |= known
                kinds.forget_classes()
            usable[name] = adapter
    return usable


@contextlib.contextmanager
def adapting(tracer: Tracer) -> Iterator[None]:
    """Looks again before each statement, since the cell itself may import a framework."""
    awaited = set(_ADAPTERS)

    def catch_up() -> None:
        if not (new := sys.modules.keys() & awaited):
            return
        usable = describe_objects()
        awaited.difference_update(new)
        for name in new - usable.keys():
            tracer.trace.control.tell(
                f"This version of {name.partition('.')[0]} is not one that %%train knows. A run can be stopped between "
                "batches and loaded again, but not resumed after a restart.",
                is_warning=True,
            )
        for name in new & usable.keys():
            for (owner, method), replacement in usable[name].patches(sys.modules[name]).items():
                undo.enter_context(replace_attribute(owner, method, _in_the_run(tracer, owner, method, replacement)))
            if watching := getattr(usable[name], "watching", None):
                undo.enter_context(watching(sys.modules[name], tracer.trace))

    with contextlib.ExitStack() as undo:
        undo.enter_context(library_steps.watching(tracer.trace))
        undo.enter_context(unknown.watching(tracer.trace))
        catch_up()
        tracer.statements.before_statement = catch_up
        yield


def _in_the_run(tracer: Tracer, owner: type, method: str, replacement: Replacement) -> Replacement:
    original, training = getattr(owner, method), threading.current_thread()

    @functools.wraps(original)
    def patched(instance: object, *arguments: object, **keywords: object) -> object:
        if threading.current_thread() is not training or tracer.trace.is_in_a_step:
            return original(instance, *arguments, **keywords)
        start = functools.partial(Fit, tracer, f"{owner.__name__}.{method}()")
        return replacement(start, original, instance, *arguments, **keywords)

    return patched
