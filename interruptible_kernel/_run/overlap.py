"""Lets a periodic checkpoint copy the optimizers' state during the next forward pass.

Only `optimizer.step()` changes the state of torch's own optimizers, so it is that call which waits for the copy.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._health import resources
from .._source.sites import Scope
from .._state import fingerprint, kinds
from .._state.marks import Marks
from .._store.staging import WORTH_A_HEAD_START


class Overlap:
    def __init__(self, marks: Marks, cell: Scope) -> None:
        self._marks = marks
        self._hook: Any = None
        # Code that reaches into the state may write through `.data`, which nothing would notice.
        self.is_allowed = not any(
            isinstance(node, ast.Attribute) and node.attr == "state" for node in ast.walk(cell.module)
        )

    def arrange(self, wait: Callable[[], None]) -> set[int]:
        """Return the ids of the tensors whose copy can be late, and have each update call `wait` first."""
        patient = self._patient_tensors()
        if patient and not self._hook:
            self._hook = register_optimizer_step_pre_hook(lambda optimizer, arguments, keywords: wait())
        return patient

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def _patient_tensors(self) -> set[int]:
        """None without a spare core, since the step would lose what the stall gains."""
        if not self.is_allowed or torch.get_num_threads() >= resources.cores():
            return set()
        known = self._marks.objects()
        functions = (
            function for one in known if kinds.kind_of(one) is kinds.Kind.CODE for function in kinds.functions_of(one)
        )
        is_compiled = any(inspect.isfunction(one) and "_torchdynamo_orig_callable" in vars(one) for one in known)
        if is_compiled or any("state" in function.__code__.co_names for function in functions):
            return set()
        optimizers = [one for one in known if torch.optim.Optimizer in type(one).__mro__]
        if not all(type(one).__module__.startswith("torch.optim.") for one in optimizers):
            return set()
        parts = (part for one in optimizers for state in one.state.values() for part in state.values())
        return {id(part) for part in parts if fingerprint.byte_count(part) >= WORTH_A_HEAD_START}
