"""Decides what each loop is for, which decides where a run may stop.

A loop over layers must never be a safe point, and that has to be known before its first pass. So the role comes from
reading the loop's source as it opens. Where nothing can be seen to train, the innermost loop is a guess, which is
corrected if a training loop turns up inside it.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._data import loaders
from .._data.iterables import sources_of
from .._source import liveness
from .._source.effects import Effects
from .._source.reader import Reader, trains_when_drawn
from .._source.sites import Scope, Site, dotted, last_name, walk_scope
from .._state.objects import kinds
from .._state.objects.looking import is_a
from .frames import UNBOUND, Frame, Loop, Role

_MOST_CALLABLES = 1000
_OBJECTS = (kinds.Kind.INSTANCE, kinds.Kind.PROTOCOL)


class Roles:
    """Remembers what it has read of each loop and function."""

    def __init__(self, cell: Scope, namespace: Mapping[str, object]) -> None:
        self.reader = Reader(namespace, cell.module, kinds.is_optimizer)
        self.cell_effects = self.reader.of_code(cell.body, namespace, cell.module)
        # When nothing can be seen to train, the innermost loop is taken for the training loop.
        self.is_guessing = not self.cell_effects.has_training_loop
        self._loops: dict[tuple[object, ...], Effects] = {}
        self._callees: dict[Site, list[str]] = {}
        self._callables: dict[int, tuple[weakref.ref[object], Effects]] = {}  # by id: hashing may run the user's code
        self._training_span: dict[Site, tuple[int, int]] = {}
        self._may_evaluate: dict[Site, bool] = {}
        self.on_forget: list[Callable[[], None]] = []

    def of_callable(self, callee: object) -> Effects:
        key = callee.__func__ if type(callee) is types.MethodType else callee
        known = self._callables.get(id(key))
        if known and known[0]() is key:
            return known[1]
        effects = self.reader.of_callable(callee)
        if len(self._callables) > _MOST_CALLABLES:
            self._callables = {number: one for number, one in self._callables.items() if one[0]() is not None}
        with contextlib.suppress(TypeError):
            self._callables[id(key)] = weakref.ref(key), effects
        return effects

    def forget(self) -> None:
        """After a pause, in which any function may have been defined again, or have been given other code."""
        for known in (self._loops, self._callables, self._training_span):
            known.clear()
        for forget in self.on_forget:
            forget()

    def classify(self, loop: Loop, frame: Frame, source: object, step: Loop | None) -> None:
        """Set the role of a loop outside a step, or inside one that may yet turn out to be an epoch."""
        effects = loop.effects = self._effects(loop.site, frame)
        sources = [] if type(source) is range else list(sources_of(source))
        loop.over_loader = any(kinds.is_loader(part) or loaders.is_loader_iterator(part) for part in sources)
        if effects.is_step and torch.is_grad_enabled():
            loop.role, self.is_guessing = Role.STEP, False
            if loop.site not in self._may_evaluate:
                self._may_evaluate[loop.site] = self._backward_is_conditional(loop.site, frame.scope)
            loop.may_evaluate = self._may_evaluate[loop.site]
        elif effects.trains and not effects.is_step:
            loop.role = Role.OUTER
        elif _is_over_model_parts(source) or (effects.update and effects.minor):
            loop.role = Role.INNER
        elif frame.scope.is_library:  # whose other loops only prepare or evaluate
            loop.role, loop.is_guess = (Role.STEP, True) if effects.may_train and step is None else (Role.SIDE, False)
        elif self.is_guessing and step is None and not self._is_minor(loop.site, effects):
            holds_more = any(not inner.minor for inner in effects.loops) and not loop.over_loader
            loop.role, loop.is_guess = Role.OUTER if holds_more else Role.STEP, True
        else:
            loop.role = Role.SIDE
        if (
            effects.may_train
            and step is None
            and (loop.role is Role.SIDE or (loop.role is Role.STEP and loop.is_guess))
        ):
            # As in `for fold in folds: net = Net(); net.fit()`. If it trains, a resume needs the line before the fit.
            loop.role, loop.role_unless_it_trains = Role.OUTER, loop.role

    def outranks(self, inner: Loop, step: Loop) -> bool:
        """Whether `step` was mistaken for the training loop, now that `inner` has opened in it."""
        if inner.role not in (Role.STEP, Role.OUTER):
            return False
        return step.is_guess or (
            inner.over_loader and not step.over_loader and bool(inner.effects and inner.effects.update)
        )

    def needs_a_look(self, site: Site, frame: Frame, step: Loop) -> bool:
        """A cheap first test for a loop inside a step: most are plainly part of it."""
        effects = self._first_effects(site, frame)
        if effects.trains:
            return step.is_guess or (effects.update and not step.over_loader)
        return not effects.minor and not effects.update

    def holds_more(self, site: Site, frame: Frame) -> bool:
        """For a loop inside one that prepares data or evaluates: whether it might be worth stopping in."""
        effects = self._first_effects(site, frame)
        return effects.trains or (not effects.minor and not torch.is_grad_enabled())

    def may_train(self, site: Site, frame: Frame) -> bool:
        effects = self._first_effects(site, frame)
        return effects.trains or effects.may_train

    def may_be_taken_for_a_step(self, comprehension: Site) -> bool:
        return self.is_guessing and not self._is_minor(comprehension, Effects(minor=True))

    def is_between_steps(self, step: Loop, frame: Frame, has_worked: bool) -> bool:
        """Whether the open statement of a step comes before all of its training, or after all of it."""
        first, last = self.training_span(step, frame)
        return frame.site is not None and (frame.site.index > last or (frame.site.index < first and not has_worked))

    def training_span(self, step: Loop, frame: Frame) -> tuple[int, int]:
        """The indexes of the step's first and last statements that train."""
        if step.site not in self._training_span:
            names, body = frame.visible(), frame.scope.sites[step.site.index + 1 : step.site.last + 1]
            known = {*names, *vars(builtins), *step.site.all_binds}
            # `shed.step()` is a mistake, and not the update that it looks like.
            body = [site for site in body if site.kind != "Expr" or site.reads <= known or site.last > site.index]
            each = ((site, self.reader.of_code(site.header, names, frame.scope.module)) for site in body)
            training = [site.index for site, effects in each if effects.trains or effects.update]
            self._training_span[step.site] = (
                (min(training), max(training)) if training else (-1, len(frame.scope.sites))
            )
        return self._training_span[step.site]

    def generator_trains(self, source: object) -> bool:
        generators = [part for part in sources_of(source) if type(part) is types.GeneratorType and part.gi_frame]
        return any(trains_when_drawn(self.reader, g.gi_code, g.gi_frame.f_globals) for g in generators)  # type: ignore[union-attr]

    def _is_minor(self, site: Site, effects: Effects) -> bool:
        is_the_only_kind = site.comprehension and all(loop.minor for loop in self.cell_effects.nested())
        return effects.minor and not is_the_only_kind

    def _first_effects(self, site: Site, frame: Frame) -> Effects:
        """With the callees that it had when it first opened."""
        return self._loops.get((site,)) or self._loops.setdefault((site,), self._effects(site, frame))

    def _effects(self, site: Site, frame: Frame) -> Effects:
        if site not in self._callees:
            calls = (node for node in walk_scope([site.comprehension or site.node]) if is_a(node, ast.Call))
            self._callees[site] = sorted({dotted(call.func).partition(".")[0] for call in calls} - site.all_binds)
        names = frame.visible()
        key = site, *[_kind_of_callee(names.get(name, UNBOUND), frame.scope) for name in self._callees[site]]
        if key not in self._loops:
            self._loops[key] = self.reader.of_loop(site, names, frame.scope.module)
        return self._loops[key]

    def _backward_is_conditional(self, loop: Site, scope: Scope) -> bool:
        body = scope.sites[loop.index + 1 : loop.last + 1]
        calls = [
            s for s in body if is_a(s.node, ast.Expr) and last_name(getattr(s.node.value, "func", s.node)) == "backward"
        ]
        return bool(calls) and all(site.is_conditional for site in calls)


def reports_to_its_generator(site: Site, iterator: object) -> bool:
    """As in `for step in steps: step.loss = ...`. Without the steps, such a generator cannot be drawn from again."""
    if type(iterator) is not types.GeneratorType:
        return False
    items = liveness.targets(site)
    written = {name.rpartition(".")[2] for name in site.all_binds if "." in name and name.partition(".")[0] in items}
    return not written.isdisjoint(iterator.gi_code.co_names)


def _kind_of_callee(callee: object, scope: Scope) -> object:
    """A library uses one class for both training and evaluation, so there each instance counts."""
    function = callee.__func__ if type(callee) is types.MethodType else callee
    if type(function) is types.FunctionType:
        return function.__code__
    return (type(callee), id(callee)) if scope.is_library and kinds.kind_of(callee) in _OBJECTS else type(callee)


def _is_over_model_parts(source: object) -> bool:
    if is_a(source, torch.nn.Module):
        return True
    if type(source) is types.GeneratorType:
        return source.gi_code.co_qualname.startswith(("Module.", "Optimizer."))
    base: Any = next((base for base in (list, tuple) if is_a(source, base)), None)
    first = base and next(base.__iter__(source), None)
    return is_a(first, torch.optim.Optimizer) or (is_a(first, torch.Tensor) and first.requires_grad)
