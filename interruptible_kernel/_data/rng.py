"""Everything random in a run, captured and put back as one: global generators, generator objects, workers."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from .._state.object_registry import ObjectRegistry
from .._state.objects import kinds, randomness
from .._state.objects.randomness import Probe, States
from . import loaders
from .loader_watch import LoaderWatch, Pass
from .loaders import Loader

_WORKERS = "workers of "


class RandomState:
    """Every source of random numbers that the run can reach."""

    def __init__(self, registry: ObjectRegistry) -> None:
        self.loaders = LoaderWatch(self._generator_states)
        self.earlier_passes: dict[str, tuple[bool, list[Pass]]] = {}  # from a checkpoint, by the loader's origin
        self.on_progress: Callable[[int, int], None] | None = None  # of catching up
        self._registry = registry
        self._probes: dict[str, Probe] = {}

    def note_progress(self, done: int, total: int) -> None:
        if self.on_progress:
            self.on_progress(done, total)

    def generators(self) -> dict[str, Any]:
        return randomness.global_generators() | self._registry.generators()

    def probes(self) -> dict[str, Probe]:
        known = self._probes
        self._probes = {
            name: known[name] if name in known and known[name].generator is generator else Probe(generator)
            for name, generator in self.generators().items()
        }
        return self._probes

    def current_probes(self) -> dict[str, Probe]:
        """As of the latest capture, which is recent enough and costs nothing."""
        return self._probes

    def capture(self) -> States:
        return self._generator_states() | self.worker_passes() if self.loaders.passes else self._generator_states()

    def worker_passes(self) -> States:
        loaders = self.persistent_loaders().items()
        return {_WORKERS + origin: b"%d" % len(self.loaders.passes[loader]) for origin, loader in loaders}

    def restore(self, states: States) -> None:
        for name, count in states.items():
            if name.startswith(_WORKERS):
                self._repeat_passes(name.removeprefix(_WORKERS), int(count))
        randomness.restore(states, self.generators())

    def reaches_weights(self, roots: dict[str, object]) -> bool:
        reached = self._registry.reachable(roots, kinds.is_loader)
        return any(isinstance(value, torch.nn.Parameter) and value.requires_grad for value, _, _, _ in reached)

    def persistent_loaders(self) -> dict[str, Loader]:
        pairs = ((self._registry.of(loader), loader) for loader in list(self.loaders.passes))
        return {tracked.origin: loader for tracked, loader in pairs if tracked}

    def _generator_states(self) -> States:
        return {name: probe.state() for name, probe in self.probes().items()}

    def _repeat_passes(self, origin: str, count: int) -> None:
        """Bring persistent workers to where `count` passes left them."""
        tracked = self._registry.at(origin)
        loader = tracked.get() if tracked else None
        if loader is None or origin not in self.earlier_passes or not getattr(loader, "persistent_workers", False):
            return
        _, passes = self.earlier_passes[origin]
        begun = len(self.loaders.passes.get(loader, ()))
        if begun >= count:
            return
        if loaders.is_deterministic(loader.dataset, loader.collate_fn):
            iter(loader)  # a later pass draws one random number fewer than the first
            self.loaders.passes[loader] = [Pass(old.random, old.drawn) for old in passes[:count]]
            return
        total = sum(old.drawn for old in passes[begun:count])
        progress = itertools.count(1)
        for old in passes[begun:count]:
            randomness.restore(old.random, self.generators())
            for _ in itertools.islice(iter(loader), old.drawn):
                self.note_progress(next(progress), total)

    def prepare_workers(self, loader: Loader, origin: str) -> None:
        """Before a resume: have the loader's workers running if and only if they were when the run began."""
        was_running, _ = self.earlier_passes[origin]
        iterator = loaders.persistent_iterator(loader)
        if iterator is not None and not was_running:
            loader._iterator = None
        elif iterator is None and was_running:
            iter(loader)
            del self.loaders.passes[loader]
