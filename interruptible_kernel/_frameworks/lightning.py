"""Lightning, under either import name.

`on_train_batch_end` comes before the counters, schedulers and validation of its step. So the safe point is the start
of the next `advance`, and a callback gives only the metrics.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .._patches import replace_attribute
from .._state.objects.views import Attributes
from .fit import Fit
from .protocol import Replacement, StartFit, View

NEEDS = "Trainer.fit Callback loops.fetchers._PrefetchDataFetcher loops.training_epoch_loop._TrainingEpochLoop.advance"

_REBUILDERS = {"StochasticWeightAveraging", "BaseFinetuning", "ModelPruning"}
_PROGRESS = "fit_loop.epoch_progress " + " ".join(
    f"fit_loop.epoch_loop.{name}"
    for name in (
        *("batch_progress", "scheduler_progress", "val_loop.batch_progress", "_batches_that_stepped"),
        *("automatic_optimization.optim_progress", "manual_optimization.optim_step_progress"),
    )
)


def views(module: ModuleType) -> dict[type, View]:
    return {
        module.Trainer: lambda trainer: Attributes(trainer, f"{_PROGRESS} _logger_connector._callback_metrics").parts()
    }


def patches(module: ModuleType) -> dict[tuple[type, str], Replacement]:
    def fit(
        start: StartFit, original: Callable[..., object], trainer: Any, *arguments: object, **keywords: object
    ) -> object:
        driver = _Driver(module, trainer, {"arguments": [*arguments, *keywords.values()]}, start)

        def body() -> Any:
            with contextlib.ExitStack() as undo:
                driver.attach(undo)
                accumulation = trainer.accumulate_grad_batches
                try:
                    return original(trainer, *arguments, **keywords)
                except BaseException:
                    trainer.accumulate_grad_batches = accumulation  # its scheduler refuses to start on its own value
                    raise

        return driver.run.run(body)

    return {(module.Trainer, "fit"): fit}


class _Driver:
    """Reports one `Trainer.fit` to the run."""

    def __init__(self, module: ModuleType, trainer: Any, given: dict[str, Any], start: StartFit) -> None:
        self._module, self._trainer, self._given = module, trainer, given
        self._loop = trainer.fit_loop.epoch_loop
        self._sums = _EpochSums(self._loop)
        self._feed: Any = None
        self._loss: Any = None
        self.run: Fit = start(self._state)

    def attach(self, undo: contextlib.ExitStack) -> None:
        trainer, fetcher = self._trainer, self._module.loops.fetchers._PrefetchDataFetcher
        self._advance, self._iterate, self._next = self._loop.advance, fetcher.__iter__, fetcher.__next__
        for kind in {base.__name__ for one in trainer.callbacks for base in type(one).__mro__} & _REBUILDERS:
            self.run.doubt(f"`{kind}` changes the trainer or the model as epochs go by, which a resume does not redo")
        callback = self._callback()
        trainer.callbacks.insert(0, callback)
        undo.callback(lambda: trainer.callbacks.remove(callback))
        changes: list[tuple[Any, str, object]] = [(self._loop, "advance", self._step)]
        changes += [
            (fetcher, "__iter__", lambda one: self._start_epoch(one)),
            (fetcher, "__next__", lambda one: self._draw(one)),
        ]
        changes += [(trainer, "num_sanity_val_steps", 0)] * self.run.is_resuming
        if live := sys.modules.get("rich.live"):  # its bar would take over sys.stdout for the whole kernel
            changes.append((live.Live, "_enable_redirect_io", lambda _: None))
        for change in changes:
            undo.enter_context(replace_attribute(*change))

    def _state(self) -> dict[str, Any]:
        trainer = self._trainer
        shown = (self._module.callbacks.ProgressBar, self._module.callbacks.ModelSummary)
        callbacks = [c for c in trainer.callbacks if not isinstance(c, shown) and type(c).__module__ != __name__]
        return self._given | {
            "trainer": trainer,
            "optimizers": list(trainer.optimizers),
            "schedulers": [config.scheduler for config in trainer.lr_scheduler_configs],
            "callbacks": callbacks,
            "more": Attributes(trainer, "should_stop precision_plugin.scaler"),
            "sums": Attributes(self._sums, "values"),
        }

    def _callback(self) -> Any:
        driver, run = self, self.run

        class MetricsCallback(self._module.Callback):  # type: ignore[misc,name-defined]
            """Reports the loss and the validation metrics, and sets the epoch on a resume."""

            def on_train_start(self, trainer: Any, model: object) -> None:
                first = run.note.setdefault("first", trainer.current_epoch)
                run.expect((trainer.max_epochs or 0) - first)
                if run.is_resuming:
                    progress = trainer.fit_loop.epoch_progress.current
                    progress.ready = progress.started = progress.processed = progress.completed = first + run.epoch

            def on_train_batch_end(
                self, trainer: Any, model: object, outputs: object, batch: object, index: int
            ) -> None:
                loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
                driver._loss = loss.detach() * trainer.accumulate_grad_batches if torch.is_tensor(loss) else None

            def on_validation_end(self, trainer: Any, model: object) -> None:
                if not trainer.sanity_checking:
                    run.log({name: value for name, value in trainer.callback_metrics.items() if "val" in name})

        return MetricsCallback()

    def _is_training(self, fetcher: Any) -> bool:
        return fetcher is self._trainer.fit_loop._data_fetcher

    def _start_epoch(self, fetcher: object) -> object:
        if self._is_training(fetcher) and not self.run.is_resuming:
            self._open(fetcher)
            return fetcher
        return self._iterate(fetcher)

    def _open(self, fetcher: object) -> None:
        self._feed = self.run.feed(lambda: (self._iterate(fetcher), _Batches(self._next, fetcher))[1], None)

    def _draw(self, fetcher: Any) -> object:
        return next(self._feed) if self._is_training(fetcher) and self._feed else self._next(fetcher)

    def _step(self, fetcher: Any) -> None:
        trainer = self._trainer
        if self.run.is_resuming:
            self._open(fetcher)
        if self._feed is None:  # a step that draws its own batches has no place between them
            self._advance(fetcher)
            return
        self.run.expect_steps(trainer.num_training_batches)
        self.run.boundary()
        self._advance(fetcher)
        self._sums.add_earlier()
        own = {
            name: value for name, value in trainer.callback_metrics.items() if "val" not in name and "epoch" not in name
        }
        rate = trainer.optimizers[0].param_groups[0].get("lr") if trainer.optimizers else None
        self.run.step_done(
            **(own if any("loss" in name for name in own) else {"loss": self._loss} | own) | {"lr": rate}
        )


class _Batches:
    """Draws from a fetcher by its original `__next__`."""

    def __init__(self, draw: Callable[[Any], Any], fetcher: object) -> None:
        self._draw, self._fetcher = draw, fetcher

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        return self._draw(self._fetcher)


class _EpochSums:
    """What `self.log(..., on_epoch=True)` has summed so far. Its holders exist again only after the next step."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._earlier: dict[str, Any] = {}

    @property
    def values(self) -> dict[str, Any]:
        sums = {
            key: one
            for key, one in self._loop._results.items()
            if one.is_tensor and one.meta.on_epoch and not one.has_reset
        }
        return self._earlier | {
            key: (one.value.clone(), getattr(one, "cumulated_batch_size", torch.tensor(0)).clone())
            for key, one in sums.items()
        }

    @values.setter
    def values(self, earlier: dict[str, Any]) -> None:
        self._earlier = earlier

    def add_earlier(self) -> None:
        for key in self._earlier.keys() & self._loop._results.keys():
            (value, count), one = self._earlier.pop(key), self._loop._results[key]
            adds = one.meta.is_mean_reduction or one.meta.is_sum_reduction
            one.value = value + one.value if adds else one.meta.reduce_fx(value, one.value)
            if one.meta.is_mean_reduction:
                one.cumulated_batch_size += count
