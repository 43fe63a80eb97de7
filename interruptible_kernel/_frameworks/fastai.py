"""fastai. Skipping with its Cancel exceptions would fire the user's callbacks again, so its two loops are replaced."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .._patches import replace_attribute
from .._state.objects.views import Attributes
from .protocol import Replacement, StartFit, View

NEEDS = "Learner._do_fit Learner._do_epoch Learner._with_events Learner.all_batches CancelEpochException"


def views(module: ModuleType) -> dict[type, View]:
    return {module.Learner: lambda learn: Attributes(learn, "model recorder").parts()}


def patches(module: ModuleType) -> dict[tuple[type, str], Replacement]:
    def fit(
        start: StartFit, original: Callable[..., object], learn: Any, *arguments: object, **keywords: object
    ) -> object:
        def state() -> dict[str, Any]:
            callbacks = [callback for callback in learn.cbs if "Progress" not in type(callback).__name__]
            counters = Attributes(learn, "train_iter pct_train smooth_loss final_record")
            return {"learn": learn, "opt": learn.opt, "callbacks": callbacks, "counters": counters}

        run, all_batches = start(state), learn.all_batches

        def epochs() -> None:
            run.expect(learn.n_epoch)
            if run.is_resuming and (bar := getattr(getattr(learn, "progress", None), "mbar", None)) is not None:
                bar.update(0)  # which starts its clock
            for epoch in range(run.note.get("epoch", 0), learn.n_epoch):
                learn.epoch = run.note["epoch"] = epoch
                learn._with_events(learn._do_epoch, "epoch", module.CancelEpochException)
                recorder = getattr(learn, "recorder", None)
                if recorder and recorder.values:
                    run.log(
                        dict(zip(recorder.metric_names[1:], recorder.values[-1], strict=False)) | {"train_loss": None}
                    )

        def batches() -> None:
            if not learn.training:
                all_batches()
                return
            learn.n_iter = len(learn.dl)
            feed = run.feed(lambda: iter(learn.dl), learn.n_iter, getattr(learn.dl, "rng", None))
            for index in itertools.count(run.steps_in_epoch):
                run.boundary()
                if (batch := next(feed, None)) is None:
                    return
                learn.one_batch(index, batch)
                run.step_done(loss=getattr(learn, "loss", None), lr=learn.opt.hypers[-1].get("lr"))

        with replace_attribute(learn, "_do_fit", epochs), replace_attribute(learn, "all_batches", batches):
            return run.run(lambda: original(learn, *arguments, **keywords))

    return {(module.Learner, "fit"): fit}
