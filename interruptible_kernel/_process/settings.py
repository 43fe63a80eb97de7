"""What the notebook has set for its whole process or thread, which a training process has to set again."""

from __future__ import annotations

import contextlib
import functools
import logging
import multiprocessing
import operator
import sys
import warnings
from collections.abc import Callable

import torch

from .._health import resources
from .._run.thread import torch_settings
from .._state import randomness

_BACKEND_FLAGS = """cudnn.benchmark cudnn.deterministic cudnn.enabled cudnn.allow_tf32 mkldnn.enabled
    cuda.matmul.allow_fp16_reduced_precision_reduction cuda.matmul.allow_bf16_reduced_precision_reduction""".split()  # noqa: SIM905


def capture(ranks: int, *, is_spawned: bool) -> Callable[[], None]:
    """The result is for cloudpickle, and for the thread that is to start the run."""
    of_the_thread, threads = torch_settings(), torch.get_num_threads()
    threads = max(1, min(threads, int(resources.cores() // ranks))) if ranks else threads
    states, seed = randomness.capture(randomness.global_generators()), torch.initial_seed()
    calls: list[Callable[[], object]] = [
        functools.partial(torch.set_default_dtype, torch.get_default_dtype()),
        functools.partial(torch.autograd.set_detect_anomaly, torch.is_anomaly_enabled()),
        functools.partial(multiprocessing.set_start_method, multiprocessing.get_start_method(allow_none=True), True),
        functools.partial(torch.multiprocessing.set_sharing_strategy, torch.multiprocessing.get_sharing_strategy()),
    ]
    if torch.are_deterministic_algorithms_enabled():
        only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        calls.append(functools.partial(torch.use_deterministic_algorithms, True, warn_only=only_warns))
    flags = {}
    with contextlib.suppress(RuntimeError):  # torch refuses to answer once its two ways of setting this are mixed
        calls.append(functools.partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    for name in _BACKEND_FLAGS:
        with contextlib.suppress(AttributeError, RuntimeError):
            flags[name] = operator.attrgetter(name)(torch.backends)
    root = logging.getLogger()
    log_format = next((handler.formatter._fmt for handler in root.handlers if handler.formatter), None)
    level, filters = root.level, [one for one in warnings.filters if one[2].__module__ == "builtins"]
    has_numpy_random = "numpy" in states

    def apply() -> None:
        for call in calls:
            call()
        for name, value in flags.items():
            owner, _, last = name.rpartition(".")
            if operator.attrgetter(name)(torch.backends) != value:
                setattr(operator.attrgetter(owner)(torch.backends), last, value)
        if log_format:
            logging.basicConfig(level=level, format=log_format)
        warnings.filters[:0] = [one for one in filters if one not in warnings.filters]  # type: ignore[index]
        of_the_thread()
        torch.set_num_threads(threads)
        if has_numpy_random and "numpy" not in sys.modules:
            __import__("numpy")
        if is_spawned:
            torch.cuda.manual_seed_all(seed)  # takes effect if CUDA starts
        randomness.wake(states)
        randomness.restore(states, randomness.global_generators())

    return apply
