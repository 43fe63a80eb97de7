"""Whether a value that is assigned during a pause reaches the run, and how to make it do so."""

from __future__ import annotations

import torch

from .. import _text
from .._control.advice import resume_line
from .._source.sites import Site, elements, names_read
from .._state.objects import kinds
from .._state.objects.kinds import Kind
from .._state.settings import settings_among
from .._tracing.baseline import Baseline
from .._tracing.frames import Frame
from .._tracing.trace import Trace


class Rebinding:
    """Reads the code that lies ahead of a paused run."""

    def __init__(self, trace: Trace, baseline: Baseline) -> None:
        self._baseline, self._namespace = baseline, trace.registry.namespace
        self._lengths = trace.lengths
        self._resume = f"`{resume_line(trace.control.options)}`"
        self._open: list[tuple[Site, set[str]]] = []  # each open loop, outermost first, and what its header has read
        self._ahead: set[str] = set()
        self._optimizers: dict[str, object] = {}  # and schedulers
        for frame in trace.frame.stack():
            self._open += [(loop.site, self._globals(frame, loop.site.reads)) for loop in frame.loops]
            names, visible = _read_from_here(frame), frame.visible()
            called = trace.registry.inspect({name: visible[name] for name in names if name in visible}).globals
            self._ahead |= self._globals(frame, names) | called
            self._optimizers |= {n: visible[n] for n in names if kinds.is_optimizer_or_scheduler(visible.get(n))}

    def explain(self, name: str, *, is_put_back: bool) -> str:
        if is_put_back:
            return (
                f"`{name}` does not count: the loop assigns it, and gets its own value back. To change it, edit the "
                f"loop and run its cell with {self._resume}."
            )
        if name not in self._namespace:
            effect = "and the run still reads it. Assign it before you resume" if name in self._ahead else "harmlessly"
            return f"`{name}` is deleted, {effect}."
        if name in self._baseline.own_names:
            return f"`{name}` counts until the loop assigns it again."
        if self._lengths and (effect := self._lengths.effect_of(name)):
            return effect
        site = next((site for site, read in self._open if name in read and site.kind != "While"), None)
        if site and site is self._open[0][0]:
            others = ", though other lines will read the new value" * (name in self._ahead)
            return f"`{name}` does not count for `{_text.clip(site.text)}`, which has begun{others}. {self._cure(name)}"
        if name not in self._ahead:
            cure = self._cure_in_an_optimizer(name) or self._cure(name)
            return f"`{name}` does not count: the lines that read it have run already. {cure}"
        if site:
            return f"`{name}` counts from the next time that `{_text.clip(site.text)}` begins."
        if kinds.kind_of(self._namespace[name]) is Kind.MODULE:
            return f"`{name}` counts from the next line that reads it. To train it, make its optimizer again too."
        return f"`{name}` counts from the next line that reads it. What was made from the old value stays as it is."

    def _cure(self, name: str) -> str:
        edit = (
            "change it in the training cell and run that" if name in self._baseline.bound else "run the training cell"
        )
        if settings_among({name: self._namespace[name]}):
            return f"To make it count, {edit} with {self._resume}."
        return f"To make it count, {edit} without `--resume`, which starts a new attempt."

    def _cure_in_an_optimizer(self, name: str) -> str:
        """A resume would not do: it takes an optimizer's settings from the checkpoint."""
        old = self._baseline.initial.get(name)
        for holder, value in sorted(self._optimizers.items()):
            is_optimizer = isinstance(value, torch.optim.Optimizer)
            settings = vars(value)["defaults"] if is_optimizer else vars(value)
            keys = [key for key, one in settings.items() if type(one) is type(old) is float and one == old]
            if not keys:
                continue
            key = next((key for key in keys if settings[key] is old), keys[0])
            if is_optimizer and type(new := self._namespace[name]) in (int, float):
                is_one_of_several = sum(isinstance(one, torch.optim.Optimizer) for one in self._optimizers.values()) > 1
                is_scheduled = key == "lr" and any(
                    vars(one).get("optimizer") is value for one in self._optimizers.values()
                )
                rest = " That is the next step's rate, and rescales the rest of its schedule." * is_scheduled
                return f"To make it count, run `%train set {f'{holder}.' * is_one_of_several}{key}={new!r}`.{rest}"
            if self._namespace.get(holder) is not value or is_optimizer:
                return "To make it count, run the training cell without `--resume`, which starts a new attempt."
            return f"To make it count, run `{holder}.{key} = {name}`."
        return ""

    def _globals(self, frame: Frame, names: frozenset[str]) -> set[str]:
        """Those that mean a variable of the notebook in this frame."""
        if frame.python is None or frame.python.f_globals is not self._namespace:
            return set()
        return {name for name in names if frame.caller is None or not frame.owns(name)}


def _read_from_here(frame: Frame) -> frozenset[str]:
    """The names in its outermost open loop, and in all that follows."""
    here = frame.loops[0].site if frame.loops else frame.site
    if here is None:
        return frozenset()
    first = here.index + (here.kind != "While") if frame.loops else here.last + 1
    again = elements(here.comprehension) if here.comprehension else []
    return names_read([*again, *(part for site in frame.scope.sites[first:] for part in site.header)])
