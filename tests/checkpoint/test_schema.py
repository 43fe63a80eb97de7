"""A record with any field missing or of another type is refused, by that field's name."""

import json

import pytest
import torch
from lab import HERE

from interruptible_kernel._checkpoint import schema
from interruptible_kernel._state.graph.graph import as_bytes

pytestmark = pytest.mark.core


def record(name="2-stopped.pt"):
    return json.loads(as_bytes(torch.load(HERE / "formats" / name, weights_only=True)["run"]))


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda one: one.update(step="5"), "`step`"),
        (lambda one: one["frames"][1].pop("serial"), r"`frames\[1\].serial`"),
        (lambda one: one["frames"][1]["loops"][0].update(role="new"), r"`frames\[1\].loops\[0\].role`"),
        (lambda one: one["frames"][1]["loops"][1]["draws"].pop("count"), r"`frames\[1\].loops\[1\].draws.count`"),
        (lambda one: one["nodes"][3].update(tensor=0.5), r"`nodes\[3\].tensor`"),
        (lambda one: one["metrics"].update(saved=None), "`metrics.saved`"),
    ],
)
def test_the_field_is_named(spoil, named):
    spoil(spoilt := record())
    with pytest.raises(schema.Malformed, match=named):
        schema.loads(json.dumps(spoilt).encode(), schema.Record)


def assert_within(old, new):
    if isinstance(old, dict):
        for key in old:
            assert_within(old[key], new[key])
    elif isinstance(old, list):
        for pair in zip(old, new, strict=True):
            assert_within(*pair)
    else:
        assert repr(old) == repr(new)


@pytest.mark.parametrize("name", ["1-stopped.pt", "1-finished.pt", "2-stopped.pt", "2-finished.pt"])
def test_reading_a_stored_record_drops_and_changes_nothing(name):
    stored = record(name)
    assert_within(stored, json.loads(schema.dumps(schema.loads(json.dumps(stored).encode(), schema.Record))))
