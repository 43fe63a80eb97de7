"""MLflow. A run is an id, and `create_run` gives the earlier run back in place of a new one.

The patches are on the client that the fluent functions, `MlflowClient` and the frameworks' loggers all end in. MLflow
cannot delete a metric's points, so a resume leaves out those that the run has.
"""

from __future__ import annotations

import collections
import functools
import importlib
import inspect
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import ModuleType

from .._metrics.collector import as_metric
from .._state.objects.looking import is_a
from . import mlflow_runs
from .ledger import Ledger, TrackerRun
from .mlflow_runs import NAME, PARENT, Client, Metric, Param, Run
from .tracker import Tracker, wrap

_KIND = "mlflow"


@dataclass
class _Live:
    """What this process has of one run."""

    client: Client
    objects: list[Run] = field(default_factory=list)  # which the user's code holds
    is_attached: bool = False
    ahead: dict[str, collections.deque[Metric]] = field(default_factory=dict)  # sent after the checkpoint
    params: dict[str, str] = field(default_factory=dict)  # as the resume found them


class MLflow(Tracker):
    """The module is that of the fluent functions, which has the stack of active runs."""

    TITLE = "MLflow"
    NEEDS = "_active_run_stack.thread_local ActiveRun MlflowClient MlflowException"

    def __init__(self, ledger: Ledger, module: ModuleType) -> None:
        super().__init__(ledger, module)
        self._live: dict[TrackerRun, _Live] = {}
        self._of_the_set_up: dict[TrackerRun, tuple[Run, int]] = {}  # begun once more; with a checksum of its points
        self._set_aside: list[Run] | None = None  # the cell's own, until the resume is certain
        self._has_waiting_points = False

    def patches(self) -> list[AbstractContextManager[object]]:
        client = importlib.import_module("mlflow.tracking._tracking_service.client").TrackingServiceClient
        own: dict[str, Callable[..., object]] = {
            "log_metric": self._log_metric,
            "log_param": self._log_param,
            "log_batch": self._log_batch,
            "set_terminated": self._set_terminated,
        }
        functions = {name: one for name, one in vars(client).items() if inspect.isfunction(one)}
        names = [name for name, one in functions.items() if list(inspect.signature(one).parameters)[1:2] == ["run_id"]]
        return [
            *(wrap(client, name, functools.partial(self._on_a_run, own.get(name))) for name in names),
            wrap(client, "create_run", self._create_run),
            wrap(self._module.ActiveRun, "__init__", self._activate),
            wrap(self._module._active_run_stack, "get", self._get_the_stack),
        ]

    def begin(self, objects: Mapping[str, object]) -> None:
        variable = self._module._active_run_stack
        if self._ledger.is_isolated and (inherited := getattr(variable.thread_local, "value", None)):
            variable.set(inherited[0])  # MLflow drops the kernel's in a child process
        stack, ledger = self._stack(), self._ledger
        self._set_aside = [one for one in stack if (run := ledger.find(_KIND, one.info.run_id)) and run.record.places]
        stack[:] = [one for one in stack if one not in self._set_aside]  # or `start_run` would refuse to run again
        entities = {f"<active {depth}>": one for depth, one in enumerate(stack)}
        others = {name: one for name, one in objects.items() if is_a(one, self._module.ActiveRun.__base__)}
        entities |= {name: one for name, one in others.items() if one not in stack and not self._has_ended(one)}
        for name, entity in entities.items():
            with self._busy():
                run = self._adopt(self._client(), entity.info.run_id, name)
            self._live[run].objects.append(entity)
            run.record.details["active"] = run.record.details.get("active") or "yes" * (entity in stack)
        for run in ledger.awaited(_KIND):
            if run.displaced and not run.record.places:  # the cell has only its id
                with self._busy():
                    self._adopt(self._client(), run.displaced, run.record.name)

    def arrive(self) -> None:
        self._take_over()
        for run, live in list(self._live.items()):
            if run.record.is_open:
                self._attach(run, live)
        self._restore_the_stack()

    def restore_the_end(self) -> None:
        self._take_over()
        self._restore_the_stack()

    def flush(self) -> None:
        if self._has_waiting_points:
            self._has_waiting_points = False
            for store in {live.client.store for live in self._live.values()}:
                store.flush_async_logging()

    def end(self) -> None:
        """After a refusal, the runs that were active before it."""
        if self._ledger.is_replaying and self._set_aside is not None:
            stack = self._stack()
            stack[:] = [one for one in stack if not ((run := self._find(one)) and run.record.places)] + self._set_aside

    # The patches

    def _create_run(self, original: Callable[..., Run], client: Client, *arguments: object, **keywords: object) -> Run:
        if self._is_busy or not self._ledger.is_the_cell:
            return original(client, *arguments, **keywords)
        run = self._ledger.claim(_KIND)
        if entity := run and self._fetch(client, run.record.identity):
            live = self._live.setdefault(run, _Live(client))
            live.objects.append(entity)
            if not self._ledger.is_replaying:
                call = inspect.signature(original).bind(client, *arguments, **keywords)
                mlflow_runs.draw_a_name(client, call.arguments)
                self._attach(run, live)
            return entity
        if run and not run.record.is_open:  # an earlier fold's, which has been deleted since
            return mlflow_runs.stand_in(run.record.identity)
        with self._busy():
            entity = original(client, *arguments, **keywords)
        if run:
            self._tell_it_is_gone(run, entity)
        run = run or self._ledger.add(_KIND, entity.info.run_id)
        self._live[run] = _Live(client, [entity], is_attached=True)
        return entity

    def _activate(self, original: Callable[..., None], active: Run, entity: Run) -> None:
        original(active, entity)
        if self._ledger.is_the_cell and not self._is_busy:
            if not ((run := self._find(entity)) and run in self._live and run.record.is_open):  # by its id
                with self._busy():
                    run = self._adopt(self._client(), entity.info.run_id, None)
            run.record.details["active"] = "yes"
            self._live[run].objects.append(active)

    def _get_the_stack(self, original: Callable[[], list[Run]]) -> list[Run]:
        """The way back may start an earlier fold's run again, and then skip the line that ends it."""
        stack, caller = original(), sys._getframe(2)
        if self._ledger.is_muted and caller.f_code.co_name == "start_run" and not caller.f_locals.get("nested"):
            stack[:] = [one for one in stack if not (run := self._find(one)) or run.record.is_open]
        return stack

    def _on_a_run(
        self,
        handler: Callable[..., object] | None,
        original: Callable[..., object],
        client: Client,
        run_id: str,
        *arguments: object,
        **keywords: object,
    ) -> object:
        ledger = self._ledger
        if self._is_busy and ledger.is_the_cell:
            return original(client, run_id, *arguments, **keywords)
        run = ledger.find(_KIND, run_id) if ledger.is_in_this_process else None
        if handler and run and not run.record.is_open and ledger.is_the_cell and not ledger.is_replaying:
            run.record.details["active"] = ""  # a client may go on logging to a run that has ended
            ledger.open(run, is_from_the_set_up=True)
        if handler and ledger.is_the_cell and run not in self._live:
            with self._busy():
                run = self._adopt(client, run_id, "")
        if handler and run in self._live and ledger.is_the_cell and not ledger.is_replaying:
            self._take_over_one(run)
            self._attach(run, self._live[run])
        call = functools.partial(original, client, run.record.identity if run else run_id)
        if not (handler and run and run in self._live):
            return call(*arguments, **keywords)
        if ledger.is_muted and not self._live[run].is_attached:
            return None
        return handler(call, run, *arguments, **keywords)

    def _log_metric(
        self,
        call: Callable[..., object],
        run: TrackerRun,
        key: str,
        value: object,
        timestamp: int | None = None,
        step: int | None = None,
        synchronous: bool = True,
        *more: object,
        **named: object,
    ) -> object:
        is_repeated = self._is_repeated(run, key, value, step or 0)
        result = (
            mlflow_runs.done(synchronous)
            if is_repeated
            else call(key, value, timestamp, step, synchronous, *more, **named)
        )
        self._note(run, {key: value}, [key], synchronous)
        return result

    def _log_batch(
        self,
        call: Callable[..., object],
        run: TrackerRun,
        metrics: Sequence[Metric] = (),
        params: Sequence[Param] = (),
        tags: Sequence[object] = (),
        synchronous: bool = True,
    ) -> object:
        new = [one for one in metrics if not self._is_repeated(run, one.key, one.value, one.step)]
        params = [one for one in params if self._can_set(run, one.key, one.value)]
        result = call(new, params, tags, synchronous) or mlflow_runs.done(synchronous)
        self._note(run, {one.key: one.value for one in metrics}, [one.key for one in metrics], synchronous)
        return result

    def _log_param(
        self, call: Callable[..., object], run: TrackerRun, key: str, value: object, synchronous: bool = True
    ) -> object:
        self._has_waiting_points |= not synchronous
        return (
            call(key, value, synchronous) if self._can_set(run, key, value) else mlflow_runs.done(synchronous) or value
        )

    def _set_terminated(
        self, call: Callable[..., object], run: TrackerRun, status: str | None = None, end_time: int | None = None
    ) -> None:
        call("KILLED" if status == "FAILED" and self._ledger.is_stopping else status, end_time)
        self._ledger.close(run)

    # Points and parameters

    def _is_repeated(self, run: TrackerRun, key: str, value: object, step: int) -> bool:
        """After an error the code has been edited, so only a point with the same value is."""
        if not (self._ledger.before_sending() and (ahead := self._live[run].ahead.get(key))):
            return False
        if ahead[0].step == step and (self._ledger.has_crashed or ahead[0].value == _as_float(value)):
            return bool(ahead.popleft())
        run.record.counts[key] = run.record.counts.get(key, 0) + len(ahead)
        ahead.clear()
        return False

    def _note(self, run: TrackerRun, values: Mapping[str, object], keys: list[str], is_synchronous: bool) -> None:
        self._has_waiting_points |= not is_synchronous
        for key in keys:
            self._ledger.count(run, key)
        self._ledger.chart(values)

    def _can_set(self, run: TrackerRun, key: str, value: object) -> bool:
        if (before := self._live[run].params.get(key, str(value))) != str(value):
            text = f"MLflow cannot change a parameter, so `{key}` stays {before!r} there, and not {str(value)!r}."
            self._ledger.tell(text, is_warning=True)
        return before == str(value)

    # Which run an id is

    def _adopt(self, client: Client, run_id: str, name: str | None) -> TrackerRun:
        """One that this cell has not made. It has a name if the set-up's objects lead to it; None if it is started."""
        ledger = self._ledger
        run = ledger.find(_KIND, run_id)
        entity = None if run else self._fetch(client, run_id)
        counts = {key: len(client.get_metric_history(run_id, key)) for key in entity.data.metrics} if entity else {}
        checksum = zlib.crc32(repr(sorted(counts.items())).encode())
        awaited = [one for one in ledger.awaited(_KIND) if not one.record.places and one.record.name == name]
        if run:
            ledger.add(_KIND, run_id, is_from_the_set_up=True)
        elif entity and awaited and entity.info.start_time > int(awaited[0].record.details.get("seen", 0)):
            run = awaited[0]
            run.is_claimed, self._of_the_set_up[run] = True, (entity, checksum)
            ledger.renamed[run_id] = run.record.identity
        else:
            run = ledger.add(_KIND, run_id, is_from_the_set_up=name is not None)
            run.record.name, run.record.counts, run.record.set_up = name or "", counts, checksum
            run.record.details["seen"] = str(entity.info.start_time if entity else 0)
            self._live[run] = _Live(client, is_attached=True)
        self._live.setdefault(run, _Live(client))
        return run

    def _find(self, entity: Run) -> TrackerRun | None:
        return self._ledger.find(_KIND, entity.info.run_id)

    def _fetch(self, client: Client, run_id: str) -> Run:
        """None if it is gone for good."""
        try:
            with self._busy():
                return client.get_run(run_id)
        except self._module.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        return None

    def _has_ended(self, entity: Run) -> bool:
        now = self._fetch(self._client(), entity.info.run_id)
        return now is None or (now.info.status != "RUNNING" and not self._find(entity))

    # Going on with a run

    def _take_over(self) -> None:
        self._set_aside = None
        for run in self._ledger.awaited(_KIND):
            if run.record.details.get("active"):  # as by the first `log_param`, which does not run again
                self._live.setdefault(run, _Live(self._client()))
        for run in self._live:
            run.is_claimed = True
        for run in list(self._of_the_set_up):
            self._take_over_one(run)

    def _take_over_one(self, run: TrackerRun) -> None:
        if run not in self._of_the_set_up:
            return
        (new, checksum), live = self._of_the_set_up.pop(run), self._live[run]
        earlier = self._fetch(live.client, run.record.identity)
        if earlier is None or earlier.info.lifecycle_stage != "active":
            del self._ledger.renamed[new.info.run_id]
            self._tell_it_is_gone(run, new)
            live.is_attached = True
            return
        is_spare = checksum == run.record.set_up and not self._ledger.is_isolated
        with self._busy():
            if is_spare:
                live.client.set_terminated(new.info.run_id, "KILLED")
                live.client.delete_run(new.info.run_id)
        fate = "is among the deleted runs" if is_spare else "is not used"
        self._ledger.tell(
            f"MLflow goes on with run `{earlier.info.run_name}`. The one that the set-up has begun, "
            f"`{new.info.run_name}`, {fate}."
        )
        variables = [one for one in list(self._ledger.namespace.values()) if is_a(one, type(earlier))]
        mlflow_runs.become([*live.objects, *(one for one in variables if one.info.run_id == new.info.run_id)], earlier)

    def _attach(self, run: TrackerRun, live: _Live) -> None:
        if live.is_attached:
            return
        live.is_attached, client, record = True, live.client, run.record
        entity = self._fetch(client, record.identity)
        with self._busy():
            if entity is None:
                entity = client.create_run(self._module._get_experiment_id())
                self._tell_it_is_gone(run, entity)
            elif record.is_open and (self._ledger.forks or entity.info.lifecycle_stage != "active"):
                entity = self._fork(run, client, entity)
            else:
                for key in entity.data.metrics:
                    points = mlflow_runs.history(client, entity, key)
                    live.ahead[key] = collections.deque(points[record.counts.get(key, 0) :])
                if record.is_open and (
                    live.objects or record.details.get("active") or entity.info.status != "FINISHED"
                ):
                    client.update_run(record.identity, "RUNNING")
                if self._ledger.has_crashed and any(live.ahead.values()):
                    self._ledger.tell(
                        f"MLflow's run `{entity.info.run_name}` has points from after this checkpoint, and cannot "
                        "delete any. They stay, and are not sent again."
                    )
            live.params = dict(entity.data.params)
            mlflow_runs.become(live.objects, client.get_run(record.identity))

    def _fork(self, run: TrackerRun, client: Client, old: Run) -> Run:
        """A copy, as of the checkpoint. Artifacts stay with the old run."""
        tags, is_deleted = dict(old.data.tags), old.info.lifecycle_stage != "active"
        tags[NAME] = old.info.run_name.partition("-attempt-")[0] + f"-{self._ledger.attempt}" * (not is_deleted)
        if PARENT in tags:
            tags[PARENT] = self._ledger.renamed.get(tags[PARENT], tags[PARENT])
        new = mlflow_runs.copy(client, old, tags, run.record.counts)
        if old.info.status == "RUNNING" and not is_deleted:
            client.set_terminated(old.info.run_id, "KILLED")
        self._rename(run, new)
        why = "MLflow's run has been deleted, so it goes on in" if is_deleted else "For this attempt, MLflow gets"
        self._ledger.tell(f"{why} a copy of the run so far: `{tags[NAME]}`.")
        return client.get_run(new.info.run_id)

    def _tell_it_is_gone(self, run: TrackerRun, new: Run) -> None:
        self._ledger.tell(
            f"MLflow's run {run.record.identity} is gone, so it goes on in a new one, `{new.info.run_name}`. That "
            "lacks the earlier steps, and the parameters that the cell had logged.",
            is_warning=True,
        )
        self._rename(run, new)
        run.record.counts = {}

    def _rename(self, run: TrackerRun, new: Run) -> None:
        self._ledger.rename(run, new.info.run_id)
        run.record.variables = dict.fromkeys(run.record.variables, new.info.run_id)

    def _restore_the_stack(self) -> None:
        stack = self._stack()
        stack[:] = [one for one in stack if not self._find(one)]
        for run in self._ledger.of(_KIND):
            live = self._live.get(run)
            if live and run.record.is_open and run.record.details.get("active"):
                active = next((one for one in live.objects if is_a(one, self._module.ActiveRun)), None)
                if entity := active or self._fetch(live.client, run.record.identity):
                    with self._busy():
                        stack.append(active or self._module.ActiveRun(entity))

    def _stack(self) -> list[Run]:
        stack: list[Run] = self._module._active_run_stack.get()
        return stack

    def _client(self) -> Client:
        return self._module.MlflowClient()._tracking_client


def _as_float(value: object) -> float | None:
    number = as_metric(value)
    return None if number is None else float(number)
