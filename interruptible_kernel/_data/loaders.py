"""What has to be read from a DataLoader's private attributes. Each use checks for the attributes that it needs."""

from __future__ import annotations

import contextlib
import gc
import inspect
from collections.abc import Iterable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils import data
from torch.utils.data import dataloader

from .._patches import replace_attribute
from .._state.objects.looking import is_a

Loader = data.DataLoader[object]
_STOCK_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


def is_loader_iterator(value: object) -> bool:
    return is_a(value, getattr(dataloader, "_BaseDataLoaderIter", ()))


def referents(iterator: object) -> list[object]:
    """What a generator or a built-in iterator holds."""
    found = gc.get_referents(iterator)
    return found + [part for item in found if inspect.isframe(item) for part in gc.get_referents(item)]


def persistent_iterator(loader: object) -> Any:
    return vars(loader).get("_iterator")


def position(iterator: object) -> int:
    return int(getattr(iterator, "_num_yielded", 0))


def seed_of(iterator: object) -> int | None:
    """That of its workers, which tells one pass from another."""
    return getattr(iterator, "_base_seed", None)


def workers_of(iterator: object) -> list[BaseProcess]:
    return list(getattr(iterator, "_workers", ()))


def dataset_of(iterator: object) -> object:
    return getattr(iterator, "_dataset", None)


def has_fixed_order(iterator: object) -> bool:
    """Whether the whole pass is decided by the time of its first batch."""
    sampler = getattr(iterator, "_index_sampler", None)
    if type(sampler) is data.BatchSampler or (_is_torchdatas(sampler) and is_a(sampler, data.BatchSampler)):
        sampler = sampler.sampler
    return type(sampler) in _STOCK_SAMPLERS or _is_torchdatas(sampler)


def _is_torchdatas(sampler: object) -> bool:
    return type(sampler).__module__ == "torchdata.stateful_dataloader.sampler"


def is_deterministic(dataset: object, collate: object) -> bool:
    """Whether loading provably draws no random numbers."""
    if collate not in (data.default_collate, data.default_convert):
        return False
    if type(dataset) is data.Subset:
        return is_deterministic(dataset.dataset, collate)
    if type(dataset) is data.ConcatDataset:
        return all(is_deterministic(part, collate) for part in dataset.datasets)
    return type(dataset).__name__ in ("TensorDataset", "list", "tuple", "Tensor", "ndarray", "range")


def loads_deterministically(iterator: object) -> bool:
    return is_deterministic(dataset_of(iterator), getattr(iterator, "_collate_fn", None))


@contextlib.contextmanager
def skipping(iterators: Iterable[Any]) -> Iterator[None]:
    """Advance the samplers of in-process loaders without loading anything.

    Exact, because the random state and the dataset's own attributes are restored afterwards.
    """
    with contextlib.ExitStack() as undo:
        for iterator in iterators:
            undo.enter_context(replace_attribute(iterator._dataset_fetcher, "fetch", lambda indices: None))
        yield


def can_skip(iterator: object) -> bool:
    return hasattr(iterator, "_dataset_fetcher") and has_fixed_order(iterator)
