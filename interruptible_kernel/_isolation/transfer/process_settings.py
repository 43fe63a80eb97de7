"""What the notebook has set for its whole process or thread, which a training process has to set again."""

from __future__ import annotations

import functools
import importlib
import logging
import multiprocessing
import operator
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ... import _log
from ..._health import resources
from ..._state.objects import randomness
from ..._threading.settings import ThreadSettings

_BACKEND_FLAGS = """cudnn.benchmark cudnn.deterministic cudnn.enabled cudnn.allow_tf32 mkldnn.enabled
    cuda.matmul.allow_fp16_reduced_precision_reduction cuda.matmul.allow_bf16_reduced_precision_reduction""".split()  # noqa: SIM905


class ProcessSettings:
    """Read in the kernel, and applied in the training process."""

    def __init__(self, ranks: int) -> None:
        self._of_the_thread, self._threads = ThreadSettings(), torch.get_num_threads()
        if ranks:
            self._threads = max(1, min(self._threads, int(resources.cores() // ranks)))
        self._random, self._seed = randomness.capture(randomness.global_generators()), torch.initial_seed()
        self._start_method = multiprocessing.get_start_method(allow_none=True)
        self._calls: list[Callable[[], object]] = [
            functools.partial(torch.set_default_dtype, torch.get_default_dtype()),
            functools.partial(torch.autograd.set_detect_anomaly, torch.is_anomaly_enabled()),
            functools.partial(torch.multiprocessing.set_sharing_strategy, torch.multiprocessing.get_sharing_strategy()),
        ]
        if torch.are_deterministic_algorithms_enabled():
            only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
            self._calls.append(functools.partial(torch.use_deterministic_algorithms, True, warn_only=only_warns))
        # torch refuses to answer once its two ways of setting this are mixed.
        with _log.ignoring(RuntimeError, "reading the matmul precision"):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                self._calls.append(functools.partial(torch.set_float32_matmul_precision, precision))
        self._flags, self._hooks_made = _backend_flags(), torch.utils.hooks.RemovableHandle.next_id
        self._loggers = [_described(logger) for logger in _users_loggers()]
        self._filters = [one for one in warnings.filters if one[2].__module__ == "builtins"]

    def apply(self, *, is_spawned: bool) -> None:
        """In the thread that is to start the run."""
        if is_spawned:
            self._apply_to_a_new_process()
        multiprocessing.set_start_method(self._start_method, force=True)
        self._of_the_thread.apply()
        torch.set_num_threads(self._threads)
        randomness.wake(self._random)
        randomness.restore(self._random, randomness.global_generators())  # a fork reseeds Python's

    def _apply_to_a_new_process(self) -> None:
        for call in self._calls:
            call()
        for name, value in self._flags.items() - _backend_flags().items():
            owner, _, last = name.rpartition(".")
            setattr(operator.attrgetter(owner)(torch.backends), last, value)
        for logger in self._loggers:
            _set_up(*logger)
        warnings.filters[:0] = [one for one in self._filters if one not in warnings.filters]  # type: ignore[index]
        if "numpy" in self._random:
            importlib.import_module("numpy")
        torch.utils.hooks.RemovableHandle.next_id += self._hooks_made  # or a new hook could take an old one's place
        torch.cuda.manual_seed_all(self._seed)  # takes effect if CUDA starts


def _backend_flags() -> dict[str, object]:
    flags = {}
    for name in _BACKEND_FLAGS:
        with _log.ignoring((AttributeError, RuntimeError), f"reading torch.backends.{name}"):
            flags[name] = operator.attrgetter(name)(torch.backends)
    return flags


def _users_loggers() -> list[logging.Logger]:
    """A library sets up its own as it is imported, but not with a file."""
    named = [one for one in logging.root.manager.loggerDict.values() if isinstance(one, logging.Logger)]
    libraries = {*sys.modules, "IPKernelApp"} - {"__main__"}
    return [logging.root] + [
        logger
        for logger in named
        if logger.name.partition(".")[0] not in libraries
        or any(isinstance(handler, logging.FileHandler) for handler in logger.handlers)
    ]


def _described(logger: logging.Logger) -> tuple[Any, ...]:
    handlers = [
        (getattr(one, "baseFilename", ""), one.level, one.formatter and (one.formatter._fmt, one.formatter.datefmt))
        for one in logger.handlers
        if isinstance(one, logging.StreamHandler)
    ]
    return logger.name, logger.level, logger.propagate, handlers


def _set_up(name: str, level: int, propagates: bool, handlers: list[tuple[Any, ...]]) -> None:
    logger = logging.getLogger(name)
    logger.setLevel(level)
    logger.propagate, logger.handlers = propagates, []
    for file, handler_level, form in handlers:
        handler = logging.FileHandler(file, encoding="utf-8", delay=True) if file else logging.StreamHandler()
        handler.setLevel(handler_level)
        handler.setFormatter(form and logging.Formatter(form[0], form[1], validate=False))
        logger.addHandler(handler)
