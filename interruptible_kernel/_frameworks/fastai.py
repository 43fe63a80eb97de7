"""fastai. Skipping with its Cancel exceptions would fire the user's callbacks again, so its two loops are replaced."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._patches import replace_attribute
from .._state.objects.views import Attributes
from .fit import Length
from .protocol import Replacement, StartFit, View

NEEDS = "Learner._do_fit Learner._do_epoch Learner._with_events Learner.all_batches CancelEpochException"
NEEDS += " CancelFitException"


def views(module: ModuleType) -> dict[type, View]:
    return {module.Learner: lambda learn: Attributes(learn, "model recorder n_epoch").parts()}


def patches(module: ModuleType) -> dict[tuple[type, str], Replacement]:
    def fit(
        start: StartFit, original: Callable[..., object], learn: Any, *arguments: object, **keywords: object
    ) -> object:
        def state() -> dict[str, Any]:
            callbacks = [callback for callback in learn.cbs if "Progress" not in type(callback).__name__]
            counters = Attributes(learn, "train_iter pct_train smooth_loss final_record scaler")
            return {"learn": learn, "opt": learn.opt, "callbacks": callbacks, "counters": counters}

        run, all_batches = start(state), learn.all_batches
        if run.leave_out():
            return None
        planned: dict[str, Any] = {"epochs": arguments[0] if arguments else keywords.get("n_epoch")}
        length = Length(
            lambda: {"epochs": planned.get("epochs", learn.n_epoch)},
            lambda: {"epochs": run.note["epoch"]},
            lambda: any(type(callback).__name__ == "ParamScheduler" for callback in learn.cbs),
            live=Attributes(learn, "n_epoch"),
        )

        def epochs() -> None:
            planned.clear()  # from here on, `learn.n_epoch` is this fit's
            run.expect(learn.n_epoch)
            if run.is_resuming and (bar := getattr(getattr(learn, "progress", None), "mbar", None)) is not None:
                bar.update(0)  # which starts its clock
            is_left = run.begin(getattr(learn.dls.train, "rng", None))
            while not is_left and run.note.setdefault("epoch", 0) < learn.n_epoch:
                learn.epoch = run.note["epoch"]
                try:
                    learn._with_events(learn._do_epoch, "epoch", module.CancelEpochException)
                except module.CancelFitException:
                    run.end(is_stopped=True)
                    raise
                recorder = getattr(learn, "recorder", None)
                if recorder and recorder.values:
                    run.log(
                        dict(zip(recorder.metric_names[1:], recorder.values[-1], strict=False)) | {"train_loss": None}
                    )
                run.note["epoch"] += 1
                is_left = run.epoch_done(is_last=False, generator=getattr(learn.dls.train, "rng", None))
            run.end()

        def batches() -> None:
            if not learn.training:
                all_batches()
                return
            learn.n_iter = len(learn.dl)
            feed = run.feed(lambda: iter(learn.dl), learn.n_iter, getattr(learn.dl, "rng", None))
            for index in itertools.count(run.steps_in_epoch):
                is_left = run.boundary()
                run.expect(learn.n_epoch)
                if is_left or (batch := next(feed, None)) is None:
                    return
                learn.one_batch(index, batch)
                run.step_done(loss=getattr(learn, "loss", None), lr=learn.opt.hypers[-1].get("lr"))

        with replace_attribute(learn, "_do_fit", epochs), replace_attribute(learn, "all_batches", batches):
            return run.run(lambda: original(learn, *arguments, **keywords), length)

    return {(module.Learner, "fit"): fit}
