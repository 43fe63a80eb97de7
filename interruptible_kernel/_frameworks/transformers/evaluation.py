"""Safe points in the transformers Trainer's evaluation.

Its predictions are local variables, and a subclass may evaluate in a way of its own. So a resume cannot skip the
batches that were done. It restores the state, runs them again without the callbacks, and restores the state once more.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from ..._patches import replace_attribute
from ..._state.checksum import checksum, has_checksum
from ..._state.objects import kinds, views
from ..._state.objects.looking import own_attributes
from ..fit import Fit
from ..validation import Validation

_OTHER_RESULTS = "the evaluation that the run stopped in is not the same now, so its metrics may differ"
_SAMPLED = 16  # of the model's tensors, and of the numbers in each


class Evaluation:
    """One evaluation during a fit. It has a safe point as it begins, and after each batch."""

    def __init__(self, run: Fit, trainer: Any, kept: dict[str, Any], validation: Validation[object]) -> None:
        """`kept` is a part of the run's state."""
        self._run, self._trainer, self._kept, self._validation = run, trainer, kept, validation
        self._thread = threading.current_thread()
        self._losses: list[object] = []
        self._watch, self._silence = contextlib.ExitStack(), contextlib.ExitStack()
        for name, value in kept.get("changed", {}).items() if run.is_resuming else ():
            views.assign(trainer, name, value)
        self._settings, self._weights = _settings(trainer), _sample(trainer.model)

    def run(self, evaluate: Callable[[], object]) -> object:
        trainer = self._trainer
        with self._watch, self._silence, replace_attribute(trainer, "prediction_step", self._predictor()):
            if self._run.is_resuming:
                silent = replace_attribute(trainer.callback_handler, "call_event", lambda *_, **__: trainer.control)
                self._silence.enter_context(silent)
            self._boundary()
            self._watch_the_model()
            metrics = evaluate()
            if self._run.is_resuming:  # it has fewer batches than it had
                self._watch.close()
                self._arrive()
                metrics = evaluate()
        self._kept.pop("changed", None)
        return metrics

    def _predictor(self) -> Callable[..., object]:
        predict = self._trainer.prediction_step

        def prediction_step(*arguments: object, **keywords: object) -> object:
            if threading.current_thread() is not self._thread:
                return predict(*arguments, **keywords)
            self._watch.close()
            result = predict(*arguments, **keywords)
            self._losses.append(result[0])
            self._batch_done()
            return result

        return prediction_step

    def _watch_the_model(self) -> None:
        """A call of the model outside `prediction_step` is a batch too, as in sentence-transformers' evaluators."""
        model = kinds.unwrapped(self._trainer.model)
        own = vars(model).get("forward")  # under mixed precision
        original = own.__func__ if isinstance(own, types.MethodType) else type(model).forward

        @functools.wraps(original)
        def forward(one: object, *arguments: object, **keywords: object) -> object:
            result = original(one, *arguments, **keywords)
            is_ours = one is model and not torch.compiler.is_compiling() and threading.current_thread() is self._thread
            if is_ours and not torch.is_grad_enabled():
                self._batch_done()
            return result

        if isinstance(own, types.MethodType):
            self._watch.enter_context(replace_attribute(model, "forward", types.MethodType(forward, model)))
        else:
            self._watch.enter_context(replace_attribute(type(model), "forward", forward))

    def _batch_done(self) -> None:
        self._validation.loop.passes += 1
        self._watch.close()  # no checkpoint must see that patch
        self._boundary()
        self._watch_the_model()

    def _boundary(self) -> None:
        run, validation = self._run, self._validation
        if run.is_resuming and validation.loop.passes == run.note["evaluated"]:
            self._arrive()
        # Code that has swapped the weights may keep the real ones in a local variable, which no checkpoint holds.
        if validation.is_wanted and checksum(self._weights) == checksum(_sample(self._trainer.model)):
            now = _settings(self._trainer)
            self._kept["changed"] = {name: old for name, old in self._settings.items() if now.get(name, old) is not old}
            run.note.update(evaluated=validation.loop.passes, losses=checksum(self._losses))
            validation.boundary()

    def _arrive(self) -> None:
        note = self._run.note
        if note["evaluated"] != self._validation.loop.passes or not has_checksum(self._losses, note["losses"]):
            self._run.misses(_OTHER_RESULTS)
        self._silence.close()
        self._validation.arrive()


def _settings(trainer: Any) -> dict[str, object]:
    """What a subclass may set aside while it evaluates. Its code has to find those as they were, when it runs again."""
    found = dict(views.parts(trainer))
    owners = found | views.Attributes(trainer, "processing_class model.config model.generation_config").parts()
    for path, owner in owners.items():
        own = own_attributes(owner) if kinds.kind_of(owner) in (kinds.Kind.INSTANCE, kinds.Kind.MODULE) else {}
        found |= {f"{path}.{name}": value for name, value in own.items() if type(value) in kinds.SCALARS}
    return found


def _sample(model: torch.nn.Module) -> list[torch.Tensor]:
    weights = [one for one in model.parameters() if one.requires_grad and type(one) is torch.nn.Parameter]
    return [one.detach().flatten()[:_SAMPLED].clone() for one in weights[:: len(weights) // _SAMPLED + 1]]
