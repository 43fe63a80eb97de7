"""The transformers Trainer. Its own resume finds the epoch and step; the state and the data's position are ours.

Its way skips batches at the sampler, which gives other augmentation in workers, and may pick a half-written folder.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._patches import replace_attribute
from .._state.objects.views import Attributes
from .fit import Amounts, Length
from .protocol import Replacement, StartFit, View

NEEDS = "Trainer.get_batch_samples Trainer.training_step Trainer._load_rng_state Trainer._load_from_checkpoint"
NEEDS += " Trainer._maybe_log_save_evaluate"

_PROGRESS = """global_step epoch log_history best_metric best_global_step best_model_checkpoint total_flos
    num_input_tokens_seen logging_steps eval_steps save_steps"""
_OWN_LOADING = ("from_checkpoint", "optimizer_and_scheduler", "rng_state", "scaler", "callback_state")
_EXTRA_EVALUATION = "the fit was evaluated after its last step, which a longer one would not have been"


def views(module: ModuleType) -> dict[type, View]:
    names = "model train_dataset " + " ".join(f"state.{name}" for name in _PROGRESS.split())
    return {module.Trainer: lambda trainer: Attributes(trainer, names).parts()}


def patches(module: ModuleType) -> dict[tuple[type, str], Replacement]:
    def train(
        start: StartFit, original: Callable[..., object], trainer: Any, *arguments: object, **keywords: object
    ) -> Any:
        def state() -> dict[str, Any]:
            callbacks = [
                c for c in trainer.callback_handler.callbacks if "Progress" not in type(c).__name__ and c is not ours
            ]
            counters = (
                "_tr_loss _initial_global_step _total_loss_scalar _globalstep_last_logged current_flos "
                "control accelerator.scaler"
            )
            optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
            found = {"trainer": trainer, "optimizer": optimizer, "lr_scheduler": trainer.lr_scheduler}
            return found | {"callbacks": callbacks, "counters": Attributes(trainer, counters)}

        run, get_batch_samples, training_step = start(state), trainer.get_batch_samples, trainer.training_step
        epoch: dict[str, Any] = {}
        losses: list[Any] = []
        report = trainer._maybe_log_save_evaluate

        class MetricsCallback(module.TrainerCallback):  # type: ignore[misc,name-defined]
            """Reports epochs, steps and evaluation metrics."""

            def on_train_begin(self, args: object, state: Any, control: Any, **_: object) -> None:
                run.expect(state.num_train_epochs if state.num_train_epochs < 10**9 else None)
                if run.begin():  # the trainer looks at its flag only after an epoch
                    control.should_training_stop = True
                    undo.enter_context(replace_attribute(trainer, "_run_epoch", lambda *_, **__: None))

            def on_epoch_end(self, args: object, state: object, control: object, **_: object) -> None:
                epoch["has_ended"] = True

            def on_epoch_begin(
                self, args: Any, state: Any, control: object, train_dataloader: Any = None, **_: object
            ) -> None:
                epoch.clear()
                epoch["has_length"] = module.has_length(train_dataloader)
                epoch["steps"] = (
                    -(-len(train_dataloader) // args.gradient_accumulation_steps)
                    if epoch["has_length"]
                    else state.max_steps
                )

            def on_step_end(self, args: Any, state: object, control: object, **_: object) -> None:
                run.step_done(loss=sum(losses), lr=trainer.optimizer.param_groups[0]["lr"])
                losses.clear()

            def on_evaluate(
                self, args: object, state: object, control: object, metrics: Any = None, **_: object
            ) -> None:
                timings = ("runtime", "per_second", "epoch", "time")
                run.log({name: value for name, value in (metrics or {}).items() if not name.endswith(timings)})

        def draw(batches: Any, *more: object, **named: object) -> object:
            if "feed" not in epoch and not run.is_left:
                epoch["feed"] = run.feed(lambda: batches, epoch["steps"])
            run.note["step"] = trainer.state.global_step
            if run.is_left or run.boundary():
                trainer.control.should_training_stop = True
                return [], None
            return get_batch_samples(epoch["feed"], *more, **named)

        def after_reporting(*more: object, **named: object) -> None:
            """The trainer reports after each step, and after each epoch."""
            report(*more, **named)
            state, control = trainer.state, trainer.control
            is_whole = epoch["has_length"] and run.steps_in_epoch >= epoch["steps"]
            is_last, is_out_of_steps = control.should_training_stop, state.global_step >= state.max_steps
            if not (epoch.get("has_ended") or (is_out_of_steps and not is_whole)):
                return
            run.note["step"], control.should_training_stop = state.global_step, False  # as a longer fit would have it
            is_left = bool(epoch.get("has_ended")) and run.epoch_done(is_last=is_last)
            if is_last:
                is_extra = trainer.args.eval_strategy == "steps" and state.global_step % state.eval_steps != 0
                run.end(is_stopped=not is_out_of_steps, doubt=_EXTRA_EVALUATION * is_extra)
            control.should_training_stop = is_last or is_left

        def limits() -> Amounts:
            settings = trainer.args
            return {"steps": settings.max_steps} if settings.max_steps > 0 else {"epochs": settings.num_train_epochs}

        def schedulers() -> list[object]:
            return [trainer.lr_scheduler] if getattr(trainer, "_created_lr_scheduler", False) else []

        def has_a_schedule() -> bool:
            return trainer.args.lr_scheduler_type != "constant" or not schedulers()

        def done() -> Amounts:
            return {"epochs": trainer.state.epoch or 0, "steps": trainer.state.global_step}

        def step(*more: object, **named: object) -> Any:
            loss = training_step(*more, **named)
            losses.append(loss.detach())
            return loss

        def body() -> Any:
            with undo:
                trainer.add_callback(ours)
                undo.callback(trainer.remove_callback, ours)
                undo.enter_context(replace_attribute(trainer, "get_batch_samples", draw))
                undo.enter_context(replace_attribute(trainer, "training_step", step))
                undo.enter_context(replace_attribute(trainer, "_maybe_log_save_evaluate", after_reporting))
                if not run.is_resuming:
                    return original(trainer, *arguments, **keywords)
                folder = _resume_at(module, trainer, run.note["step"], undo)
                return original(
                    trainer,
                    folder,
                    *arguments[1:],
                    **{k: v for k, v in keywords.items() if k != "resume_from_checkpoint"},
                )

        ours, undo = MetricsCallback(), contextlib.ExitStack()
        return run.run(body, Length(limits, done, has_a_schedule, schedulers))

    return {(module.Trainer, "train"): train}


def _resume_at(module: ModuleType, trainer: Any, step: int, undo: contextlib.ExitStack) -> str:
    folder = undo.enter_context(tempfile.TemporaryDirectory())
    state = dataclasses.replace(module.TrainerState(), global_step=step, train_batch_size=trainer._train_batch_size)
    state.compute_steps(trainer.args, max(step, 1))
    state.stateful_callbacks = dict(trainer.state.stateful_callbacks)
    state.save_to_json(os.path.join(folder, module.TRAINER_STATE_NAME))
    changes: list[tuple[object, str, object]] = [
        (trainer, f"_load_{name}", lambda *_, **__: None) for name in _OWN_LOADING
    ]
    changes += [
        (trainer, "get_resumed_dataloader", lambda loader, count: loader),
        (module, "skip_first_batches", lambda loader, count: loader),
    ]
    changes += [(trainer.args, "ignore_data_skip", False), (trainer.args, "eval_on_start", False)]
    for change in changes:
        undo.enter_context(replace_attribute(*change))
    return folder
