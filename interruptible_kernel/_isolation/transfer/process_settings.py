"""What the notebook has set for its whole process or thread, which a training process has to set again."""

from __future__ import annotations

import functools
import importlib
import logging
import multiprocessing
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..._devices import backends, flags
from ..._health import resources
from ..._state.objects import randomness
from ..._threading.settings import ThreadSettings
from . import rank_devices


class _Imports:
    """Imports some modules wherever it is unpickled."""

    def __init__(self, names: list[str]) -> None:
        self._names = [importlib.import_module(name).__name__ for name in names]

    def __reduce__(self) -> tuple[object, ...]:
        return _Imports, (self._names,)


class ProcessSettings:
    """Read in the kernel, and applied in the training process."""

    def __init__(self, ranks: int) -> None:
        self._backends = _Imports(backends.providers())  # first, since torch knows their devices only afterwards
        self._of_the_thread, self._threads = ThreadSettings(), torch.get_num_threads()
        if ranks:
            self._threads = max(1, min(self._threads, int(resources.cores() // ranks)))
        self._random, self._seed = randomness.capture(randomness.global_generators()), torch.initial_seed()
        self._current = [backends.current(kind) for kind in backends.started()]
        self._start_method = multiprocessing.get_start_method(allow_none=True)
        self._calls: list[Callable[[], object]] = [
            functools.partial(torch.set_default_dtype, torch.get_default_dtype()),
            functools.partial(torch.autograd.set_detect_anomaly, torch.is_anomaly_enabled()),
            functools.partial(torch.multiprocessing.set_sharing_strategy, torch.multiprocessing.get_sharing_strategy()),
        ]
        if torch.are_deterministic_algorithms_enabled():
            only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
            self._calls.append(functools.partial(torch.use_deterministic_algorithms, True, warn_only=only_warns))
        self._flags, self._hooks_made = flags.read(), torch.utils.hooks.RemovableHandle.next_id
        self._loggers = [_described(logger) for logger in _users_loggers()]
        self._filters = [one for one in warnings.filters if one[2].__module__ == "builtins"]

    def apply(self, *, is_spawned: bool) -> None:
        """In the thread that is to start the run."""
        if is_spawned:
            self._apply_to_a_new_process()
        multiprocessing.set_start_method(self._start_method, force=True)
        randomness.wake(self._random)
        self._of_the_thread.apply()
        for device in self._current:
            backends.make_current(rank_devices.own(device))
        torch.set_num_threads(self._threads)
        randomness.restore(self._random, randomness.global_generators())  # a fork reseeds Python's

    def _apply_to_a_new_process(self) -> None:
        for call in self._calls:
            call()
        flags.write(self._flags)
        for logger in self._loggers:
            _set_up(*logger)
        warnings.filters[:0] = [one for one in self._filters if one not in warnings.filters]  # type: ignore[index]
        if "numpy" in self._random:
            importlib.import_module("numpy")
        torch.utils.hooks.RemovableHandle.next_id += self._hooks_made  # or a new hook could take an old one's place
        for module in backends.modules().values():
            if hasattr(module, "manual_seed_all"):
                module.manual_seed_all(self._seed)  # takes effect if its backend starts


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
