"""The state that DistributedDataParallel keeps beside its module.

After its first step it sorts the gradients into buckets, in the order in which they were ready. With more than two
ranks, a gradient's place in its bucket decides the order of a sum, and so its last bits.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator

import torch
from msgspec import Struct
from torch.nn.parallel import DistributedDataParallel

from .. import _log
from .._patches import replace_attribute
from .._state.object_registry import ObjectRegistry
from .._state.objects import kinds

Layout = list[list[int]]  # the parameters in each bucket


class DdpRecord(Struct):
    """What a checkpoint keeps of one wrapper."""

    buckets: Layout | None
    syncs: bool


class DdpState:
    """Finds the run's DDP wrappers, and saves and restores their buckets."""

    def __init__(self, registry: ObjectRegistry) -> None:
        self._registry = registry
        self._wrappers: weakref.WeakKeyDictionary[DistributedDataParallel, Layout | None] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        build: Callable[..., None] = DistributedDataParallel.__init__

        def __init__(wrapper: DistributedDataParallel, *arguments: object, **keywords: object) -> None:
            build(wrapper, *arguments, **keywords)
            self._wrappers[wrapper] = None

        if torch.distributed.is_initialized():
            self._wrappers.update(
                {one: None for one in gc.get_objects() if DistributedDataParallel in type(one).__mro__}
            )
        with replace_attribute(DistributedDataParallel, "__init__", __init__):
            yield

    def record(self, problems: list[str]) -> dict[str, DdpRecord]:
        """On every rank at once."""
        found = {}
        for origin, wrapper in self._by_origin():
            name = origin.rpartition("#")[2]
            try:
                if any(
                    state is not None and kinds.kind_of(state) is not kinds.Kind.IGNORED
                    for _, state in wrapper._comm_hooks
                ):
                    problems.append(f"`{name}` has a communication hook with a state of its own")
                found[origin] = DdpRecord(self._layout(wrapper), wrapper.require_forward_param_sync)
            except (AttributeError, RuntimeError):
                _log.ignored("reading DDP's buckets")
                problems.append(f"the order in which the ranks sum the gradients of `{name}` cannot be read")
        return found

    def restore(self, record: dict[str, DdpRecord], reasons: list[str]) -> None:
        """On every rank at once, before the weights and gradients."""
        for origin, wrapper in self._by_origin():
            saved = record.get(origin)
            wrapper.require_forward_param_sync = saved.syncs if saved else True
            if (saved and not saved.buckets) or wrapper.process_group.size() <= 2:
                continue
            with _log.ignoring((AttributeError, RuntimeError, LookupError), "rebuilding DDP's buckets"):
                if saved and saved.buckets and self._layout(wrapper) is None and not wrapper.static_graph:
                    _fake_a_backward_pass(wrapper, saved.buckets)
                if saved and self._layout(wrapper) == saved.buckets:
                    continue
            reasons.append(f"the ranks sum the next gradients of `{origin.rpartition('#')[2]}` in another order")

    def _by_origin(self) -> list[tuple[str, DistributedDataParallel]]:
        pairs = ((self._registry.of(kinds.unwrapped(wrapper)), wrapper) for wrapper in list(self._wrappers))
        return sorted({tracked.origin.removeprefix("0#"): wrapper for tracked, wrapper in pairs if tracked}.items())

    def _layout(self, wrapper: DistributedDataParallel) -> Layout | None:
        """None while the buckets are the first ones."""
        if self._wrappers[wrapper] is None and wrapper.process_group.size() > 2:
            # What the next forward pass would begin with.
            wrapper._has_rebuilt_buckets |= wrapper.reducer._rebuild_buckets()
            if wrapper._has_rebuilt_buckets:
                places = {id(weight): place for place, weight in enumerate(wrapper.parameters())}
                buckets = wrapper.reducer._get_zeros_like_grad_buckets()
                self._wrappers[wrapper] = [[places[id(weight)] for weight in bucket.parameters()] for bucket in buckets]
        return self._wrappers[wrapper]


def _fake_a_backward_pass(wrapper: DistributedDataParallel, layout: Layout) -> None:
    weights = list(wrapper.parameters())
    ordered = [weights[place] for bucket in layout for place in bucket]
    wrapper.reducer.prepare_for_forward()
    wrapper.reducer.prepare_for_backward([])
    for weight in ordered:
        weight.backward(torch.zeros_like(weight))
