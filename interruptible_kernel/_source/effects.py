"""What a piece of code would do to a model, read from its source and that of the user's functions it calls.

A loop's role has to be known before its first pass ends: a critic's loop inside a GAN step looks like a
training loop until one sees the generator's update below it. Hence reading ahead, not watching.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType

from .._owner import is_traced_module
from .functions import closure_of, find_source, is_generator
from .sites import Comprehension, Definition, Site, cached_weakly, dotted, elements, last_name, names_read, walk_scope

_UNKNOWN = object()
_BACKWARD = {"backward", "manual_backward", "grad", "grad_and_value"}
_NOT_AN_OPTIMIZER = re.compile(r"sched|sch$|lr|env|bar|prof|warm|stop|ema|anneal|decay|sim|game", re.I)
_PARTS_OF_A_MODEL = re.compile(r"param|layers|modules|children|buffers|state_dict|optimi[sz]ers|\bopts\b|grads|weights")
_FITS = re.compile(r"fit|fit_\w*(cycle|cos|sgdr)|fine_tune|lr_find")
_FRAMEWORK_NAMES = ("fastai", "keras", "lightning", "pytorch_lightning", "transformers")
_FRAMEWORKS = re.compile(rf"\b({'|'.join(_FRAMEWORK_NAMES)})\b")
_EVALUATION = {"no_grad", "inference_mode", "eval", "set_grad_enabled"}
_NEEDS_WATCHING = {"next", "iter", "islice", "input", "getpass"}


@dataclass(eq=False)
class Effects:
    """Of one pass over some code. What happens inside its loops is under `loops`."""

    backward: bool = False
    update: bool = False
    evaluates: bool = False
    watched: bool = False  # draws from an iterator or asks for input
    loops: list[Effects] = field(default_factory=list)
    minor: bool = False  # as a loop: a comprehension, or one over the parts of a model

    def add(self, other: Effects) -> None:
        self.backward |= other.backward
        self.update |= other.update
        self.evaluates |= other.evaluates
        self.watched |= other.watched
        # Each once: classes that all call `super().__init__()` would otherwise multiply each other's loops.
        self.loops = list(dict.fromkeys(self.loops + other.loops))

    def add_loop(self, body: Effects) -> None:
        self.loops.append(body)
        self.watched |= body.watched
        self.evaluates |= body.evaluates
        # A loop that only applies gradients, over parameters or optimizers, is the update of the code round it.
        self.update |= body.update and not body.trains

    def nested(self) -> Iterator[Effects]:
        pending, met = list(self.loops), set(self.loops)
        while pending:
            yield (loop := pending.pop())
            pending += [inner for inner in loop.loops if inner not in met]
            met.update(loop.loops)

    @property
    def trains(self) -> bool:
        return self.backward or self.has_training_loop

    @property
    def has_training_loop(self) -> bool:
        return any(loop.backward for loop in self.nested())

    @property
    def is_step(self) -> bool:
        """Whether a pass over this loop body is a training step, as opposed to an epoch or no training."""
        if self.backward and self.update:
            return True
        if any(loop.update and loop.trains for loop in self.nested()):
            return False
        return self.backward or (self.update and self.trains)


class Reader:
    """Works out effects, following calls into the user's functions."""

    def __init__(self, namespace: Mapping[str, object], cell: ast.Module, is_optimizer: Callable[[object], bool]):
        self._namespace = namespace
        self._cell = cell
        self._is_optimizer = is_optimizer
        imports = [ast.unparse(node) for node in ast.walk(cell) if isinstance(node, ast.Import | ast.ImportFrom)]
        self._may_use_a_framework = any(map(_FRAMEWORKS.search, imports)) or any(
            name in sys.modules for name in _FRAMEWORK_NAMES
        )
        self._open: set[ast.AST] = set()
        self._definitions: dict[ast.AST, Effects] = {}

    def of_code(self, nodes: Iterable[ast.AST], names: Mapping[str, object], module: ast.Module) -> Effects:
        self._definitions.clear()
        return self._read(nodes, names, module)

    def of_loop(self, site: Site, names: Mapping[str, object], module: ast.Module) -> Effects:
        self._definitions.clear()
        if site.comprehension:
            position = site.comprehension.generators.index(site.node)  # type: ignore[arg-type]
            return self._comprehension(site.comprehension, position, names, module)
        assert isinstance(site.node, ast.For | ast.While)
        return self._loop(site.node, names, module)

    def of_callable(self, callee: object) -> Effects:
        self._definitions.clear()
        return self._callable(callee)

    def _read(self, nodes: Iterable[ast.AST], names: Mapping[str, object], module: ast.Module) -> Effects:
        effects, pending = Effects(), list(nodes)
        while pending:
            node = pending.pop()
            if isinstance(node, ast.For | ast.While):
                effects.add_loop(self._loop(node, names, module))
                pending += [*node.orelse, *([node.iter] if isinstance(node, ast.For) else [])]
            elif isinstance(node, Comprehension):
                effects.add_loop(self._comprehension(node, 0, names, module))
            elif not isinstance(node, Definition | ast.Lambda):
                pending += ast.iter_child_nodes(node)
                effects.update |= _applies_gradient(node)
                if isinstance(node, ast.Call):
                    effects.add(self._call(node, names, module))
        return effects

    def _loop(self, node: ast.For | ast.While, names: Mapping[str, object], module: ast.Module) -> Effects:
        if isinstance(node, ast.While):
            return self._read([node.test, *node.body], names, module)
        body = self._read(node.body, _Without(names, node.target), module)
        body.minor = bool(_PARTS_OF_A_MODEL.search(ast.unparse(node.iter))) or _changes_its_items(node)
        return body

    def _comprehension(self, node: Comprehension, at: int, names: Mapping[str, object], module: ast.Module) -> Effects:
        names = _Without(names, node.generators[at].target)
        body = self._read(node.generators[at].ifs, names, module)
        if at + 1 < len(node.generators):
            body.add_loop(self._comprehension(node, at + 1, names, module))
        else:
            body.add(self._read(elements(node), names, module))
        body.minor = True
        return body

    def _call(self, node: ast.Call, names: Mapping[str, object], module: ast.Module) -> Effects:
        name, callee = last_name(node.func), _look_up(node.func, names)
        effects = Effects(name in _BACKWARD, evaluates=name in _EVALUATION, watched=name in _NEEDS_WATCHING)
        if name == "step" and isinstance(node.func, ast.Attribute):
            owner = _look_up(node.func.value, names)
            named_otherwise = _NOT_AN_OPTIMIZER.search(ast.unparse(node.func.value))
            effects.update = not named_otherwise if owner is _UNKNOWN else self._is_optimizer(owner)
            if effects.update:
                for closure in [*node.args, *(keyword.value for keyword in node.keywords)]:
                    effects.backward |= self._by_name(closure, names, module).backward
                return effects
        if isinstance(node.func, ast.Attribute) and self._is_a_fit(name, node.func.value, names):
            effects.loops.append(Effects(backward=True, update=True))
        effects.add(self._by_name(node.func, names, module) if callee is _UNKNOWN else self._callable(callee))
        return effects

    def _is_a_fit(self, method: str, receiver: ast.expr, names: Mapping[str, object]) -> bool:
        """A call of a framework's training loop."""
        if not (_FITS.fullmatch(method) or method == "train") or not self._may_use_a_framework:
            return False
        owner = _look_up(receiver, names)
        owner = owner if hasattr(type(owner), method) else _UNKNOWN  # the name is yet to be rebound
        is_trainer = "trainer" in (ast.unparse(receiver) if owner is _UNKNOWN else type(owner).__name__).lower()
        is_theirs = owner is _UNKNOWN or any(_FRAMEWORKS.match(str(base.__module__)) for base in type(owner).__mro__)
        return is_theirs and (is_trainer or method != "train")

    def _by_name(self, node: ast.expr, names: Mapping[str, object], module: ast.Module) -> Effects:
        """For a callee that does not exist yet: whatever the user has defined under that name."""
        effects, name = Effects(), last_name(node)
        if isinstance(node, ast.Lambda):
            return self._read([node.body], names, module)
        for source in {module, self._cell}:
            for definition in _definitions(source).get(name, ()):
                effects.add(self._definition(definition, _Without(names, definition), source))
        if isinstance(node, ast.Attribute):
            for owner in self._user_classes():
                effects.add(self._callable(vars(owner).get(name)))
        elif isinstance(found := _look_up(node, names), FunctionType | MethodType):
            effects.add(self._callable(found))
        return effects

    def _user_classes(self) -> Iterator[type]:
        for value in list(self._namespace.values()):
            is_module = type(value) is ModuleType and is_traced_module(value.__name__)
            for member in list(vars(value).values()) if is_module else [value]:
                if issubclass(type(member), type) and is_traced_module(member.__module__):
                    yield member  # type: ignore[misc]

    def _callable(self, callee: object, instance: object = _UNKNOWN) -> Effects:
        if type(callee) is MethodType:
            return self._callable(callee.__func__, callee.__self__)
        if type(callee) is functools.partial:
            return self._callable(callee.func)
        if type(callee) is not FunctionType:
            is_class = issubclass(type(callee), type)
            kind = callee if is_class else type(callee)
            if not is_traced_module(kind.__module__):
                return Effects()
            method = inspect.getattr_static(kind, "__init__" if is_class else "__call__", None)
            return self._callable(method, _UNKNOWN if is_class else callee) if method is not callee else Effects()
        if is_generator(callee.__code__):
            return Effects()
        source = find_source(callee.__code__)
        if source is None:
            wrapped = callee.__dict__.get("__wrapped__")
            return self._callable(wrapped, instance) if wrapped else Effects()
        names = dict(closure_of(callee))
        if instance is not _UNKNOWN and source.node.args.args:
            names[source.node.args.args[0].arg] = instance
        outer = _Without(callee.__globals__, source.node)
        return self._definition(source.node, _Without(outer, None, names), source.module)

    def _definition(self, node: ast.FunctionDef, names: Mapping[str, object], module: ast.Module) -> Effects:
        if node in self._open:
            return Effects()
        if node not in self._definitions:
            self._open.add(node)
            try:
                self._definitions[node] = self._read([*node.decorator_list, *node.body], names, module)
            finally:
                self._open.discard(node)
        return self._definitions[node]


class _Without(Mapping[str, object]):
    """Names as seen from inside a loop or function, whose own variables have no known value yet."""

    def __init__(self, outer: Mapping[str, object], node: ast.AST | None, known: dict[str, object] | None = None):
        self._outer, self._known = outer, known or {}
        self._hidden = _own_names(node) if node else frozenset()

    def __getitem__(self, name: str) -> object:
        if name in self._known:
            return self._known[name]
        if name in self._hidden:
            raise KeyError(name)
        return self._outer[name]

    def __iter__(self) -> Iterator[str]:
        return iter({*self._known, *(name for name in self._outer if name not in self._hidden)})

    def __len__(self) -> int:
        return sum(1 for _ in self)


@cached_weakly
def _own_names(node: ast.AST) -> frozenset[str]:
    parts = walk_scope([node.args, *node.body] if isinstance(node, ast.FunctionDef) else [node])
    return frozenset(
        part.arg if isinstance(part, ast.arg) else part.id
        for part in parts
        if isinstance(part, ast.arg) or (isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store))
    )


@functools.lru_cache(maxsize=64)
def _definitions(module: ast.Module) -> dict[str, list[ast.FunctionDef]]:
    found: dict[str, list[ast.FunctionDef]] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            found.setdefault(node.name, []).append(node)
    return found


def trains_when_drawn(reader: Reader, code: CodeType, names: Mapping[str, object]) -> bool:
    """Whether a generator with this code takes training steps itself."""
    source = find_source(code)
    effects = reader.of_code(source.node.body, _Without(names, source.node), source.module) if source else Effects()
    return effects.trains and (effects.update or any(loop.update for loop in effects.nested()))


def _look_up(node: ast.AST, names: Mapping[str, object]) -> object:
    """The value of a dotted name, without running a property or `__getattr__`."""
    first, *attributes = dotted(node).split(".")
    value = names.get(first, _UNKNOWN)
    for attribute in attributes:
        if value is _UNKNOWN or value is None:
            return _UNKNOWN
        owner, value = value, inspect.getattr_static(value, attribute, _UNKNOWN)
        if issubclass(type(value), staticmethod | classmethod):
            value = value.__func__
        elif type(value) is FunctionType and not issubclass(type(owner), type | ModuleType):
            value = value if attribute in getattr(owner, "__dict__", ()) else MethodType(value, owner)
        elif issubclass(type(value), property):
            return _UNKNOWN
    return _UNKNOWN if value is None else value


def _changed_in_place(node: ast.AST) -> ast.AST | None:
    match node:
        case ast.AugAssign(target=target) | ast.Assign(targets=[ast.Attribute(attr="data") as target]):
            return target
        case ast.Call(func=ast.Attribute(attr="add_" | "sub_" | "addcdiv_" | "copy_" | "mul_" | "lerp_", value=target)):
            return target
    return None


def _applies_gradient(node: ast.AST) -> bool:
    """`p -= lr * p.grad`, `p.data.add_(g)` and their like."""
    target = _changed_in_place(node)
    if target is None:
        return False
    text = ast.unparse(target)
    if "grad" in text:
        return False
    subtracts = isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Sub) and isinstance(node.value, ast.BinOp)
    return subtracts or text.endswith(".data") or any(last_name(part) == "grad" for part in ast.walk(node))


def _changes_its_items(loop: ast.For) -> bool:
    """Whether the loop updates, in place, what it iterates over or what that indexes."""
    items = _own_names(loop.target)
    for node in walk_scope(loop.body):
        target = _changed_in_place(node)
        if target is not None and (items & names_read([target]) or last_name(target) in items):
            return len(loop.body) <= 3
    return False
