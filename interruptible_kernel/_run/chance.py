"""Everything random in a run, captured and put back as one: global generators, generator objects, workers."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable
from typing import Any

import torch

from .._state import kinds, randomness
from .._state.marks import Marks
from .._state.randomness import Probe, States
from . import loaders
from .loaders import Loaders, Pass

_WORKERS = "workers of "


class Chance:
    def __init__(self, marks: Marks) -> None:
        self.loaders = Loaders(self._generator_states)
        self.earlier_passes: dict[str, tuple[bool, list[Pass]]] = {}  # from a checkpoint, by the loader's origin
        self.on_progress: Callable[[int, int], None] = lambda done, total: None
        self._marks = marks
        self._probes: dict[str, Probe] = {}
        self._latest: dict[str, tuple[Any, bytes]] = {}

    def generators(self) -> dict[str, Any]:
        return randomness.global_generators() | self._marks.generators()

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
        states = self._generator_states()
        for origin, loader in self.persistent_loaders().items():
            states[_WORKERS + origin] = b"%d" % len(self.loaders.passes[loader])
        return states

    def restore(self, states: States) -> None:
        for name, count in states.items():
            if name.startswith(_WORKERS):
                self._repeat_passes(name.removeprefix(_WORKERS), int(count))
        randomness.wake(states)
        randomness.restore(states, self.generators())

    def reaches_weights(self, roots: dict[str, Any]) -> bool:
        reached = self._marks.reachable(roots, kinds.is_loader)
        return any(isinstance(value, torch.nn.Parameter) and value.requires_grad for value, _, _ in reached)

    def persistent_loaders(self) -> dict[str, Any]:
        marked = ((self._marks.of(loader), loader) for loader in list(self.loaders.passes))
        return {mark.origin: loader for mark, loader in marked if mark}

    def _generator_states(self) -> States:
        states, latest = {}, {}
        for name, probe in self.probes().items():
            reading, known = probe.read(), self._latest.get(name)
            is_known = known and known[0] == reading and not probe.may_miss_a_change(known[1])
            states[name] = known[1] if known and is_known else randomness.state_of(probe.generator)
            latest[name] = reading, states[name]
        self._latest = latest
        return states

    def _repeat_passes(self, origin: str, count: int) -> None:
        """Bring persistent workers to where `count` passes left them."""
        mark = self._marks.at(origin)
        loader = mark.get() if mark else None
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
            batches = itertools.islice(iter(loader), old.drawn)
            collections.deque((self.on_progress(next(progress), total) for _ in batches), maxlen=0)

    def prepare_workers(self, loader: Any, origin: str) -> None:
        """Before a resume: have the loader's workers running if and only if they were when the run began."""
        was_running, _ = self.earlier_passes[origin]
        iterator = loaders.persistent_iterator(loader)
        if iterator is not None and not was_running:
            loader._iterator = None
        elif iterator is None and was_running:
            iter(loader)
            del self.loaders.passes[loader]
