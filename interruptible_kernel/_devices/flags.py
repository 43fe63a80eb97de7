"""The process-wide switches of `torch.backends` that decide which kernels run, and so the last bits of a result."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import _log

Flag = bool | str
# In the order in which they are to be set: each `fp32_precision` overrides the older switches and the one above it.
_ATTRIBUTES = """cudnn.enabled cudnn.benchmark cudnn.deterministic cudnn.allow_tf32 mkldnn.enabled
    cuda.matmul.allow_fp16_reduced_precision_reduction cuda.matmul.allow_bf16_reduced_precision_reduction
    cuda.matmul.allow_fp16_accumulation fp32_precision cudnn.fp32_precision cudnn.conv.fp32_precision
    cudnn.rnn.fp32_precision cuda.matmul.fp32_precision mkldnn.matmul.fp32_precision mkldnn.conv.fp32_precision
    mkldnn.rnn.fp32_precision""".split()  # noqa: SIM905
_FUNCTIONS = {
    **{
        f"backends.cuda.{kind}_sdp_enabled": f"backends.cuda.enable_{kind}_sdp"
        for kind in ("flash", "mem_efficient", "math", "cudnn")
    },
    "backends.cuda.fp16_bf16_reduction_math_sdp_allowed": "backends.cuda.allow_fp16_bf16_reduction_math_sdp",
    "backends.mha.get_fastpath_enabled": "backends.mha.set_fastpath_enabled",
    "get_float32_matmul_precision": "set_float32_matmul_precision",
}


def read() -> dict[str, Flag]:
    """By the expression that gives each. Those that this torch lacks are left out."""
    found = {name: _read(name) for name in _writers()}
    return {name: value for name, value in found.items() if value is not None}


def write(wanted: Mapping[str, Flag]) -> None:
    """Only those that differ, since torch complains once its old and new switches for TF32 have both been used."""
    for name, writer in _writers().items():
        if name in wanted and _read(name) != wanted[name]:
            writer(wanted[name])


def _writers() -> dict[str, Callable[[Flag], None]]:
    functions = {f"torch.{getter}()": functools.partial(_call, setter) for getter, setter in _FUNCTIONS.items()}
    return functions | {f"torch.backends.{name}": functools.partial(_assign, name) for name in _ATTRIBUTES}


def _read(expression: str) -> Flag | None:
    # torch refuses to answer for an old switch once the new one has been used.
    with _log.ignoring((AttributeError, RuntimeError), f"reading {expression}"):
        found = _find(expression.removeprefix("torch.").removesuffix("()"))
        return found() if callable(found) else found  # type: ignore[no-any-return]
    return None


def _call(function: str, value: Flag) -> None:
    _find(function)(value)


def _assign(name: str, value: Flag) -> None:
    owner, _, last = f"backends.{name}".rpartition(".")
    setattr(_find(owner), last, value)


def _find(path: str) -> Any:
    return operator.attrgetter(path)(torch)
