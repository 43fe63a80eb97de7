"""The state that DistributedDataParallel keeps beside its module.

After its first step it sorts the gradients into buckets, in the order in which they were ready. With more than two
ranks, a gradient's place in its bucket decides the order of a sum, and so its last bits.
"""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .._patches import replace_attribute
from .._state import kinds
from .._state.marks import Marks

Layout = list[list[int]]  # the parameters in each bucket


class Replicas:
    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self._wrappers: weakref.WeakKeyDictionary[Any, Layout | None] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        build = DistributedDataParallel.__init__

        def __init__(wrapper: Any, *arguments: Any, **keywords: Any) -> None:
            build(wrapper, *arguments, **keywords)
            self._wrappers[wrapper] = None

        if torch.distributed.is_initialized():
            self._wrappers.update(
                {one: None for one in gc.get_objects() if DistributedDataParallel in type(one).__mro__}
            )
        with replace_attribute(DistributedDataParallel, "__init__", __init__):
            yield

    def record(self, problems: list[str]) -> dict[str, Any]:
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
                found[origin] = {"buckets": self._layout(wrapper), "syncs": wrapper.require_forward_param_sync}
            except (AttributeError, RuntimeError):
                problems.append(f"the order in which the ranks sum the gradients of `{name}` cannot be read")
        return found

    def restore(self, record: dict[str, Any], reasons: list[str]) -> None:
        """On every rank at once, before the weights and gradients."""
        for origin, wrapper in self._by_origin():
            saved = record.get(origin, {})
            wrapper.require_forward_param_sync = saved.get("syncs", True)
            if (saved and not saved["buckets"]) or wrapper.process_group.size() <= 2:
                continue
            with contextlib.suppress(AttributeError, RuntimeError, LookupError):
                if self._layout(wrapper) is None and not wrapper.static_graph:
                    _act_out_a_backward_pass(wrapper, saved["buckets"])
                if self._layout(wrapper) == saved["buckets"]:
                    continue
            reasons.append(f"the ranks sum the next gradients of `{origin.rpartition('#')[2]}` in another order")

    def _by_origin(self) -> list[tuple[str, Any]]:
        marked = ((self._marks.of(kinds.unwrapped(wrapper)), wrapper) for wrapper in list(self._wrappers))
        return sorted({mark.origin.removeprefix("0#"): wrapper for mark, wrapper in marked if mark}.items())

    def _layout(self, wrapper: Any) -> Layout | None:
        """None while the buckets are the first ones."""
        if self._wrappers[wrapper] is None and wrapper.process_group.size() > 2:
            # What the next forward pass would begin with.
            wrapper._has_rebuilt_buckets |= wrapper.reducer._rebuild_buckets()
            if wrapper._has_rebuilt_buckets:
                places = {id(weight): place for place, weight in enumerate(wrapper.parameters())}
                buckets = wrapper.reducer._get_zeros_like_grad_buckets()
                self._wrappers[wrapper] = [[places[id(weight)] for weight in bucket.parameters()] for bucket in buckets]
        return self._wrappers[wrapper]


def _act_out_a_backward_pass(wrapper: Any, layout: Layout) -> None:
    weights = list(wrapper.parameters())
    ordered = [weights[place] for bucket in layout for place in bucket]
    wrapper.reducer.prepare_for_forward()
    wrapper.reducer.prepare_for_backward([])
    for weight in ordered:
        weight.backward(torch.zeros_like(weight))
