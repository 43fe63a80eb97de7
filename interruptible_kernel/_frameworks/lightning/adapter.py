"""Lightning, under either import name.

`on_train_batch_end` comes before the counters, schedulers and validation of its step. So the safe point is the start
of the next `advance`, and a callback gives only the metrics. In a validation, it is the drawing of each batch.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch

from ..._patches import replace_attribute
from ..._state.objects.views import Attributes, added, in_place
from ..fit import Amounts, Fit, Length
from ..protocol import Replacement, StartFit, View
from ..validation import Validation
from .results import LoggedResults

NEEDS = "Trainer.fit Callback loops.fetchers._PrefetchDataFetcher loops.training_epoch_loop._TrainingEpochLoop.advance"

# Only after a checkpoint of an earlier release.
_NO_SUMS = "Finish took one more step, since Lightning has an epoch's metrics only after a step"
_DEFAULT_EPOCHS = 1000
_LENGTH = "fit_loop.max_epochs fit_loop.epoch_loop.max_steps"
_LOGS = """_logger_connector._logged_metrics _logger_connector._first_loop_iter _logger_connector._current_fx
    fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader"""
_VALIDATING = " fit_loop.epoch_loop.val_loop._logged_outputs fit_loop.epoch_loop.val_loop._module_mode.mode"
_SET_BY_CONNECTORS = "_default_root_dir _last_val_time _val_check_time_interval datamodule val_check_batch"
_REBUILDERS = {"StochasticWeightAveraging", "BaseFinetuning", "ModelPruning"}
_PROGRESS = "fit_loop.epoch_progress " + " ".join(
    f"fit_loop.epoch_loop.{name}"
    for name in (
        *("batch_progress", "scheduler_progress", "val_loop.batch_progress", "_batches_that_stepped"),
        *("automatic_optimization.optim_progress", "manual_optimization.optim_step_progress"),
    )
)


def views(module: ModuleType) -> dict[type, View]:
    names = f"{_PROGRESS} {_LENGTH} _logger_connector._callback_metrics"
    theirs = frozenset({*inspect.signature(module.Trainer).parameters, *_SET_BY_CONNECTORS.split()})

    def trainer_state(trainer: object) -> dict[str, object]:
        return Attributes(trainer, names).parts() | in_place(_callbacks(module, trainer)) | added(trainer, theirs)

    return {module.Trainer: trainer_state}


def _callbacks(module: ModuleType, trainer: object) -> list[object]:
    shown = (module.callbacks.ProgressBar, module.callbacks.ModelSummary)
    return [c for c in getattr(trainer, "callbacks", ()) if not isinstance(c, shown) and type(c).__module__ != __name__]


def patches(module: ModuleType) -> dict[tuple[type, str], Replacement]:
    def fit(
        start: StartFit, original: Callable[..., object], trainer: Any, *arguments: object, **keywords: object
    ) -> object:
        driver = _Driver(module, trainer, {"arguments": [*arguments, *keywords.values()]}, start)

        def body() -> Any:
            with contextlib.ExitStack() as undo:
                driver.attach(undo)
                accumulation, scheduler = (
                    trainer.accumulate_grad_batches,
                    module.callbacks.GradientAccumulationScheduler,
                )
                if driver.run.is_resuming and any(isinstance(one, scheduler) for one in trainer.callbacks):
                    trainer.accumulate_grad_batches = 1  # as before the fit that this one goes back into
                try:
                    return original(trainer, *arguments, **keywords)
                except BaseException:
                    trainer.accumulate_grad_batches = accumulation  # its scheduler refuses to start on its own value
                    raise

        return driver.run.run(body, driver.length)

    return {(module.Trainer, "fit"): fit}


class _Driver:
    """Reports one `Trainer.fit` to the run."""

    def __init__(self, module: ModuleType, trainer: Any, given: dict[str, Any], start: StartFit) -> None:
        self._module, self._trainer, self._given = module, trainer, given
        self._loop = trainer.fit_loop.epoch_loop
        self._sums, self._figures = LoggedResults(trainer, self._loop), LoggedResults(trainer, self._loop.val_loop)
        self._validation: Validation[Any] | None = None
        self._validating: contextlib.ExitStack | None = None  # while the validation loop runs
        self._validation_fetcher: object = None
        self._feed: Any = None
        self._loss: Any = None
        self._undo: contextlib.ExitStack
        self.run: Fit = start(self._state)
        self.run.watch_loaders(self._loaders)
        self.length = Length(
            self._limits,
            self._done,
            lambda: bool(self._schedulers()),
            self._schedulers,
            live=Attributes(trainer, _LENGTH),
        )

    def attach(self, undo: contextlib.ExitStack) -> None:
        trainer, fetcher = self._trainer, self._module.loops.fetchers._PrefetchDataFetcher
        self._advance, self._iterate, self._next = self._loop.advance, fetcher.__iter__, fetcher.__next__
        epochs, self._undo = trainer.fit_loop, undo
        self._on_run_start, self._on_advance_end = epochs.on_run_start, epochs.on_advance_end
        if self.run.is_resuming and trainer.current_epoch > self.run.note["first"] + self.run.epoch:
            self._set_the_epoch()  # or a trainer that has been at its end would not start
        if self.run.is_resuming and trainer.global_step >= self._limits().get("steps", math.inf):
            self._loop.automatic_optimization.optim_progress.optimizer.step.total.reset()
            self._loop.manual_optimization.optim_step_progress.total.reset()
        self._run_validation = self._loop.val_loop.run
        for kind in {base.__name__ for one in trainer.callbacks for base in type(one).__mro__} & _REBUILDERS:
            self.run.doubt(f"`{kind}` changes the trainer or the model as epochs go by, which a resume does not redo")
        callback = self._callback()
        trainer.callbacks.insert(0, callback)
        undo.callback(lambda: trainer.callbacks.remove(callback))
        changes: list[tuple[Any, str, object]] = [(self._loop, "advance", self._step)]
        changes += [
            (self._loop.val_loop, "run", self._validate),
            (epochs, "on_run_start", self._begin),
            (epochs, "on_advance_end", self._end_epoch),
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
        return self._given | {
            "trainer": trainer,
            "optimizers": list(trainer.optimizers),
            "schedulers": self._schedulers(),
            "callbacks": _callbacks(self._module, trainer),
            "more": Attributes(trainer, "should_stop precision_plugin.scaler"),
            "sums": Attributes(self._sums, "values holders"),
            "figures": Attributes(self._figures, "holders"),
            "logs": Attributes(trainer, _LOGS + _VALIDATING * bool(self._validating)),
        }

    def _callback(self) -> Any:
        driver, run = self, self.run

        class MetricsCallback(self._module.Callback):  # type: ignore[misc,name-defined]
            """Reports the loss and the validation metrics, and sets the epoch on a resume."""

            def on_train_start(self, trainer: Any, model: object) -> None:
                run.expect((trainer.max_epochs or 0) - run.note.setdefault("first", trainer.current_epoch))
                if run.is_resuming:
                    driver._set_the_epoch()

            def on_train_batch_end(
                self, trainer: Any, model: object, outputs: object, batch: object, index: int
            ) -> None:
                loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
                driver._loss = loss.detach() * trainer.accumulate_grad_batches if torch.is_tensor(loss) else None

            def on_validation_end(self, trainer: Any, model: object) -> None:
                if not trainer.sanity_checking:
                    run.log({name: value for name, value in trainer.callback_metrics.items() if "val" in name})

        return MetricsCallback()

    def _loaders(self) -> dict[str, object]:
        loops = {"training": self._trainer.fit_loop, "validation": self._loop.val_loop}
        return {name: getattr(loop._combined_loader, "flattened", None) for name, loop in loops.items()}

    def _schedulers(self) -> list[object]:
        return [config.scheduler for config in self._trainer.lr_scheduler_configs]

    def _limits(self) -> Amounts:
        epochs, steps = self._trainer.max_epochs, self._trainer.max_steps
        epochs = _DEFAULT_EPOCHS if epochs is None and steps == -1 else epochs
        return {unit: count for unit, count in (("epochs", epochs), ("steps", steps)) if count not in (None, -1)}

    def _done(self) -> Amounts:
        return {"epochs": self._trainer.current_epoch, "steps": self._trainer.global_step}

    def _set_the_epoch(self) -> None:
        progress, epoch = self._trainer.fit_loop.epoch_progress.current, self.run.note["first"] + self.run.epoch
        progress.ready = progress.started = progress.processed = progress.completed = epoch

    def _begin(self) -> None:
        self._on_run_start()
        if self.run.begin():
            self._stop()

    def _end_epoch(self) -> None:
        trainer, run = self._trainer, self.run
        is_out_of_steps = trainer.global_step >= self._limits().get("steps", math.inf)
        if is_out_of_steps and not self._loop._num_ready_batches_reached():
            run.end()  # a longer fit would not have ended the epoch here
        self._on_advance_end()
        is_stopped = trainer.should_stop and trainer.fit_loop._can_stop_early
        is_last = is_stopped or is_out_of_steps or trainer.current_epoch >= self._limits().get("epochs", math.inf)
        if run.epoch_done(is_last=is_last):
            self._stop()
        elif is_last:
            run.end(is_stopped=is_stopped)

    def _stop(self) -> None:
        self._trainer.should_stop = True
        self._undo.enter_context(replace_attribute(self._trainer.fit_loop, "min_epochs", 0))
        self._undo.enter_context(replace_attribute(self._loop, "min_steps", None))

    def _leave_the_epoch(self, fetcher: object) -> NoReturn:
        """As if `should_stop` had been set during the last step, after which Lightning validates."""
        trainer, loop = self._trainer, self._loop
        has_validated = loop._should_check_val_fx(fetcher)
        self._stop()
        if not has_validated and loop._should_check_val_fx(fetcher):
            trainer.validating, is_first = True, trainer._logger_connector._first_loop_iter
            loop.val_loop.run()
            trainer.training, trainer._logger_connector._first_loop_iter = True, is_first
        raise StopIteration

    def _is_training(self, fetcher: Any) -> bool:
        return fetcher is self._trainer.fit_loop._data_fetcher

    def _validate(self) -> object:
        if not self.run.is_in_an_epoch or self._validating:
            return self._run_validation()
        if not self.run.is_resuming:
            self.run.note.update(is_first=self._trainer._logger_connector._first_loop_iter, loader=0)
        try:
            with contextlib.ExitStack() as self._validating:
                return self._run_validation()
        finally:
            self._validating = self._validation = None

    def _start_validating(self, fetcher: object, validating: contextlib.ExitStack) -> None:
        """Lightning calls the hooks that begin a validation after this, so a resume arrives at the first draw."""
        has_more = self.run.note["has_more"] if self.run.is_resuming else not self._loop._num_ready_batches_reached()
        self._validation = validating.enter_context(self.run.validation(has_more=has_more))
        self._validation_fetcher = fetcher
        self._iterate(fetcher)

    def _draw_for(self, validation: Validation[Any], fetcher: object) -> object:
        note, val_loop, is_resuming = self.run.note, self._loop.val_loop, self.run.is_resuming
        if validation.loop.draws is None:
            total = sum(val_loop.max_batches)
            validation.start(_Batches(self._next, fetcher), total if isinstance(total, int) else None)
        batch = next(validation)
        if is_resuming and batch[2] == note["loader"] != 0:
            # Lightning believes that it comes from the first loader, and would take this batch for a change of loader.
            self._answer_once(val_loop, "_store_dataloader_outputs", None)
        note["loader"] = batch[2]
        return batch

    def _answer_once(self, owner: object, method: str, answer: object) -> None:
        def instead(*_: object) -> object:
            patch.close()
            return answer

        patch = self._undo.enter_context(replace_attribute(owner, method, instead))

    def _start_epoch(self, fetcher: object) -> object:
        if self._validating and not self._validation and not self._is_training(fetcher):
            self._start_validating(fetcher, self._validating)
            return fetcher
        if self._is_training(fetcher) and not self.run.is_resuming:
            self._open(fetcher)
            return fetcher
        return self._iterate(fetcher)

    def _open(self, fetcher: object) -> None:
        self._feed = self.run.feed(lambda: (self._iterate(fetcher), _Batches(self._next, fetcher))[1], None)

    def _draw(self, fetcher: Any) -> object:
        if self._validation and fetcher is self._validation_fetcher:
            return self._draw_for(self._validation, fetcher)
        return next(self._feed) if self._is_training(fetcher) and self._feed else self._next(fetcher)

    def _step(self, fetcher: Any) -> None:
        trainer = self._trainer
        if self.run.is_resuming:
            self._open(fetcher)
        if self.run.resumes_validating:
            trainer._logger_connector._first_loop_iter = self.run.note["is_first"]
            self._answer_once(self._loop, "_should_check_val_fx", True)
            return
        if self._feed is None:  # a step that draws its own batches has no place between them
            self._advance(fetcher)
            return
        self.run.expect_steps(trainer.num_training_batches)
        is_left = self.run.boundary()
        self.run.expect((trainer.max_epochs or 0) - self.run.note["first"])
        if is_left and not self._sums.has_earlier:
            self._leave_the_epoch(fetcher)
        elif is_left:
            self.run.overruns(_NO_SUMS)
            self._stop()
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
