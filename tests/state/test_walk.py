"""The paths by which objects are known. Checkpoints hold them, so they must not change."""

import types

import pytest
import torch
from lab import Lab
from torch import nn

from interruptible_kernel._isolation.transfer import changes
from interruptible_kernel._state.walk import Walk

pytestmark = pytest.mark.core


def paths(roots, **options):
    return {visit.path: visit for visit in Walk({}, **options).under(roots)}


def test_each_object_is_met_once_by_its_shortest_path():
    layer = nn.Linear(1, 1, bias=False)
    roots = {"a": {"nets": [layer], (1, 2): []}, "b": types.SimpleNamespace(net=layer)}
    assert set(paths(roots)) == {"a", "a['nets']", "a[<1>]", "b", "b.net", "b.net.weight"}


def test_excluded_and_skipped_objects_are_not_entered():
    roots = {"a": [[]], "b": [{}], "c": [set()]}
    assert set(paths(roots, excluded={"a"}, skip=lambda value: value is roots["b"])) == {"c", "c[0]"}


def test_a_long_list_of_samples_is_one_object():
    assert set(paths({"samples": [torch.zeros(1000) for _ in range(100)]})) == {"samples"}


def test_a_tensor_is_data_if_any_dataset_holds_a_slice_of_it():
    data, other = torch.zeros(9), torch.zeros(9)
    found = paths({"data": data, "other": other, "set": torch.utils.data.TensorDataset(data[:4])})
    assert (found["data"].in_dataset, found["other"].in_dataset) == (True, False)


def test_a_function_leads_to_the_variables_that_it_reads(tmp_path):
    namespace = Lab(tmp_path, "history, unused = [], []\ndef note(x): history.append(x)").namespace
    walk = Walk(namespace)
    assert ({visit.path for visit in walk.under({"note": namespace["note"]})}, walk.globals) == (
        {"note", "history"},
        {"history"},
    )


def test_a_child_process_also_gets_wrappers_and_a_modules_own_tables():
    net = nn.DataParallel(nn.Linear(1, 1))
    saved = {id(visit.value) for visit in paths({"net": net}).values()}
    sent = set(map(id, changes.walk(["net"], {"net": net}).values()))
    assert sent - saved >= {id(net), id(net.module._parameters)}
    assert saved <= sent
