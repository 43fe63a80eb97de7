"""What an adapter is given and has to provide, and the switch that applies adapters for the length of a run."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from .._patches import replace_attribute
from .._run.fits import Fit
from .._run.session import Session
from .._state import kinds, views
from . import unknown

# The module whose import shows that a framework is in use, and its adapter.
_ADAPTERS = {
    "fastai.learner": "fastai",
    "lightning.pytorch": "lightning",
    "pytorch_lightning": "lightning",
    "transformers.trainer": "transformers",
    "keras.src.backend.torch.trainer": "keras",
    "accelerate.accelerator": "accelerate",
}

StartFit = Callable[[Callable[[], dict[str, Any]]], Fit]


class Adapter(Protocol):
    NEEDS: str  # the dotted attributes of the module that it relies on

    def views(self, module: Any) -> dict[type, Callable[[Any], dict[str, Any]]]:
        """The state of the framework's objects between two fits."""

    def patches(self, module: Any) -> dict[tuple[type, str], Callable[..., Any]]:
        """For each method that trains, what to call instead: `(start, original, self, *arguments, **keywords)`."""


def describe_objects() -> dict[str, Adapter]:
    """Teach the state's encoder the objects of the frameworks in use. Return the adapters that fit."""
    usable: dict[str, Adapter] = {}
    for name in _ADAPTERS.keys() & sys.modules.keys():
        adapter: Any = importlib.import_module(f".{_ADAPTERS[name]}", __package__)
        with contextlib.suppress(AttributeError):
            operator.attrgetter(*adapter.NEEDS.split())(sys.modules[name])
            if not (known := adapter.views(sys.modules[name])).keys() <= views.by_class.keys():
                views.by_class |= known
                kinds.forget_classes()
            usable[name] = adapter
    return usable


@contextlib.contextmanager
def adapting(session: Session) -> Iterator[Callable[[], None]]:
    """Yields a function to call between statements, since the cell itself may import a framework."""
    done: set[str] = set()

    def catch_up() -> None:
        new = {name for name in _ADAPTERS if name in sys.modules} - done
        usable = describe_objects() if new else {}
        done.update(new)
        for name in new - usable.keys():
            session.tell(
                f"This version of {name.partition('.')[0]} is not one that %%train knows. A run can be stopped between "
                "batches and loaded again, but not resumed after a restart.",
                is_warning=True,
            )
        for name in new & usable.keys():
            for (owner, method), replacement in usable[name].patches(sys.modules[name]).items():
                undo.enter_context(replace_attribute(owner, method, _in_the_run(session, owner, method, replacement)))

    with contextlib.ExitStack() as undo:
        undo.enter_context(unknown.watching(session))
        catch_up()
        yield catch_up


def _in_the_run(session: Session, owner: type, method: str, replacement: Callable[..., Any]) -> Callable[..., Any]:
    original = getattr(owner, method)

    @functools.wraps(original)
    def patched(instance: Any, *arguments: Any, **keywords: Any) -> Any:
        step = session.tracer.step
        if not session.is_training_thread() or (step and not step.is_guess):
            return original(instance, *arguments, **keywords)
        start = functools.partial(Fit, session, f"{owner.__name__}.{method}()")
        return replacement(start, original, instance, *arguments, **keywords)

    return patched
