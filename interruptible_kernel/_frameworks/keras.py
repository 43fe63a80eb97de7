"""Keras 3 on torch. `stop_training` would end the epoch early, so the safe point is in the batches' iterator."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from .._patches import replace_attribute
from .._state.objects.views import Attributes
from .fit import Length
from .protocol import Replacement, StartFit, View

NEEDS = "TorchEpochIterator.__next__ callbacks_module.History"

_PART_OF_THE_DATA = "with `steps_per_epoch`, the next epoch starts the data again instead of going on in it"


def views(module: ModuleType) -> dict[type, View]:
    def model_state(model: Any) -> dict[str, object]:
        optimizer = getattr(model, "optimizer", None)
        state = {"<weights>": [variable.value for variable in model.variables]}
        return state | (
            {"<optimizer>": [variable.value for variable in optimizer.variables]}
            if optimizer and optimizer.built
            else {}
        )

    return {
        sys.modules["keras"].Layer: model_state,
        module.callbacks_module.History: lambda history: Attributes(history, "history epoch params").parts(),
    }


def patches(module: ModuleType) -> dict[tuple[type, str], Replacement]:
    keras, iterators = sys.modules["keras"], module.TorchEpochIterator

    def fit(
        start: StartFit, original: Callable[..., object], model: Any, *arguments: object, **keywords: object
    ) -> object:
        call = inspect.signature(original).bind(model, *arguments, **keywords)
        call.apply_defaults()
        given, iterate = call.arguments, iterators.__iter__
        callbacks = keras.tree.flatten(getattr(given["callbacks"], "callbacks", given["callbacks"]) or [])
        callbacks += (
            [] if any(isinstance(c, keras.callbacks.History) for c in callbacks) else [keras.callbacks.History()]
        )

        def state() -> dict[str, Any]:
            metrics = [variable.value for metric in model.metrics for variable in metric.variables]
            seeds = sys.modules["keras.src.random.seed_generator"].global_seed_generator().state.value
            return {"model": model, "callbacks": list(callbacks), "metrics": metrics, "seeds": seeds}

        class MetricsCallback(keras.callbacks.Callback):  # type: ignore[misc,name-defined]
            """Marks the start of each epoch, and reports the validation metrics."""

            is_next = False
            data: object = None  # the training data's adapter, once an epoch has begun

            def on_train_begin(self, logs: object = None) -> None:
                if run.is_resuming:
                    begin_monitors()
                if run.begin():
                    undo.enter_context(replace_attribute(model, "_initial_epoch", given["epochs"]))

            def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
                self.is_next, run.note["epoch"] = True, epoch

            def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
                run.log({name: value for name, value in (logs or {}).items() if name.startswith("val_")})
                run.note["epoch"], is_last = epoch + 1, model.stop_training or epoch + 1 >= given["epochs"]
                note_the_epoch()
                if given["steps_per_epoch"]:
                    run.doubt(_PART_OF_THE_DATA)
                model.stop_training |= run.epoch_done(is_last=is_last)
                if is_last:
                    run.end(is_stopped=model.stop_training)
                run.frame.doubts.discard(_PART_OF_THE_DATA)

        def begin_monitors() -> None:
            for callback, had_begun in zip(callbacks, run.note["monitors"], strict=False):
                if had_begun and getattr(callback, "monitor_op", 0) is None:
                    callback._set_monitor_op()  # or it would later, and negate the restored `min_delta` again

        def note_the_epoch() -> None:
            run.note["monitors"] = [getattr(callback, "monitor_op", None) is not None for callback in callbacks]
            if ours.data is not None:
                run.note["shuffle"] = getattr(ours.data, "_epoch", 0)  # the seed of the epoch's order

        def has_a_schedule() -> bool:
            rate = getattr(model.optimizer, "_learning_rate", None)
            return callable(rate) or any(isinstance(c, keras.callbacks.LearningRateScheduler) for c in callbacks)

        def steps(batches: Any) -> Iterator[object]:
            if ours.data is None and "shuffle" in run.note:
                batches.data_adapter._epoch = run.note["shuffle"]
            ours.data = batches.data_adapter
            note_the_epoch()
            feed = run.feed(
                lambda: iterate(batches), batches.num_batches and -(-batches.num_batches // batches.steps_per_execution)
            )
            while True:
                model.stop_training |= (is_left := run.boundary())
                if is_left or (batch := next(feed, None)) is None:
                    return
                try:
                    yield batch
                finally:
                    if sys.exception() is None or model.stop_training:
                        run.step_done(**model.get_metrics_result(), lr=model.optimizer.learning_rate)

        def training_or_not(batches: object) -> Iterator[object]:
            is_training, ours.is_next = ours.is_next, False
            return steps(batches) if is_training else iterate(batches)

        def body() -> Any:
            run.expect(given["epochs"] - given["initial_epoch"])
            given.update(initial_epoch=given["initial_epoch"] + run.epoch, callbacks=[*callbacks, ours])
            results = keras.Model._get_metrics_result_or_logs

            def results_or_logs(one: Any, logs: object) -> object:
                return results(one, logs or one.get_metrics_result())  # no logs, if resumed after an epoch's last step

            with (
                undo,
                replace_attribute(iterators, "__iter__", training_or_not),
                replace_attribute(keras.Model, "_get_metrics_result_or_logs", results_or_logs),
            ):
                return original(*call.args, **call.kwargs)

        run, ours, undo = start(state), MetricsCallback(), contextlib.ExitStack()
        limits, done = lambda: {"epochs": given["epochs"]}, lambda: {"epochs": run.note["epoch"]}
        return run.run(body, Length(limits, done, has_a_schedule, builds_state=True))

    return {(keras.Model, "fit"): fit}
