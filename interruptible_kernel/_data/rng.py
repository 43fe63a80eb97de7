"""Everything random in a run, captured and put back as one: global generators, generator objects, workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._state.object_registry import ObjectRegistry
from .._state.objects import kinds, randomness
from .._state.objects.randomness import Probe, States
from .catching_up import CatchingUp
from .loader_watch import LoaderWatch
from .loaders import Loader

_WORKERS = "workers of "


class RandomState:
    """Every source of random numbers that the run can reach."""

    def __init__(self, registry: ObjectRegistry) -> None:
        self.loaders = LoaderWatch(self._generator_states)
        self.catching_up = CatchingUp(self.loaders, self.generators, self.note_progress)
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
            if name.startswith(_WORKERS) and (tracked := self._registry.at(origin := name.removeprefix(_WORKERS))):
                self.catching_up.to_the_end_of(tracked.get(), origin, int(count))
        randomness.restore(states, self.generators())

    def reaches_weights(self, roots: dict[str, object]) -> bool:
        reached = self._registry.reachable(roots, kinds.is_loader)
        return any(isinstance(value, torch.nn.Parameter) and value.requires_grad for value, _, _, _ in reached)

    def persistent_loaders(self) -> dict[str, Loader]:
        pairs = ((self._registry.of(loader), loader) for loader in list(self.loaders.passes))
        return {tracked.origin: loader for tracked, loader in pairs if tracked}

    def _generator_states(self) -> States:
        return {name: probe.state() for name, probe in self.probes().items()}
