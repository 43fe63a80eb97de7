"""Reads, copies and makes MLflow's own objects. It knows nothing of checkpoints."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Mapping
from typing import Any, TypeAlias

Client: TypeAlias = Any
Run: TypeAlias = Any
Metric: TypeAlias = Any
Param: TypeAlias = Any
PARENT, NAME = "mlflow.parentRunId", "mlflow.runName"  # tags


def history(client: Client, entity: Run, key: str) -> list[Metric]:
    return sorted(client.get_metric_history(entity.info.run_id, key), key=lambda point: point.timestamp)


def copy(client: Client, old: Run, tags: Mapping[str, str], counts: Mapping[str, int]) -> Run:
    """A new run with the old one's parameters, and that many points of each metric."""
    new = client.create_run(old.info.experiment_id, tags=tags)
    metrics = [one for key, count in counts.items() for one in history(client, old, key)[:count]]
    entities = importlib.import_module("mlflow.entities")
    metrics = [entities.Metric(one.key, one.value, one.timestamp, one.step) for one in metrics]
    client.log_batch(new.info.run_id, metrics, [entities.Param(*pair) for pair in old.data.params.items()])
    return new


def become(objects: list[Run], entity: Run) -> None:
    for one in objects:
        vars(one.info).update(vars(entity.info))
        vars(one.data).update(vars(entity.data))


def stand_in(run_id: str) -> Run:
    entities = importlib.import_module("mlflow.entities")
    return entities.Run(entities.RunInfo(run_id, "0", "", "FINISHED", 0, 0, "active"), entities.RunData())


def done(is_synchronous: bool) -> object:
    """What a logging call returns when it has nothing to send."""
    operations = importlib.import_module("mlflow.utils.async_logging.run_operations")
    return None if is_synchronous else operations.RunOperations([])


def draw_a_name(client: Client, arguments: Mapping[str, Any]) -> None:
    """As `create_run` with these arguments would. A local store draws from `random`, and so may the training."""
    is_named = arguments.get("run_name") or NAME in (arguments.get("tags") or {})
    if not is_named and (draw := getattr(inspect.getmodule(type(client.store)), "_generate_random_name", None)):
        draw()
