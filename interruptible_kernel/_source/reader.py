"""Reads the effects of a piece of code from its source, and from that of the functions it calls.

A loop's role has to be known before its first pass ends: a critic's loop inside a GAN step looks like a
training loop until one sees the generator's update below it. Hence reading ahead, not watching.

A library's function is read only if its package has a backward pass, or if it is given something that trains.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

from .._owner import is_traced_module, is_user_file
from .._packages import FRAMEWORKS, held_by, is_followable, is_of_a_training_package, package_of
from .effects import (
    Effects,
    applies_gradient,
    changes_its_items,
    combined,
    is_named_like_training,
    keeps_an_iterator,
    only_gathers_gradients,
)
from .functions import LibraryModule, closure_of, find_source, is_generator, likely_source
from .names import (
    UNKNOWN,
    Arguments,
    Names,
    Result,
    Unmade,
    Without,
    arguments_of,
    body_of,
    definitions,
    identity,
    is_code,
    look_up,
    value_of,
)
from .sites import Comprehension, Definition, Site, elements, last_name, walk_scope

_BACKWARD = {"backward", "manual_backward", "grad", "grad_and_value"}
_NOT_AN_OPTIMIZER = re.compile(r"sched|sch$|lr|env|bar|prof|warm|stop|ema|anneal|decay|sim|game", re.I)
_PARTS_OF_A_MODEL = re.compile(r"param|layers|modules|children|buffers|state_dict|optimi[sz]ers|\bopts\b|grads|weights")
_FITS = re.compile(r"fit|fit_\w*(cycle|cos|sgdr)|fine_tune|lr_find")
_FRAMEWORKS = re.compile(rf"\b({'|'.join(FRAMEWORKS)})\b")
_DEEPEST = 20  # calls. What lies below is judged when the run gets there
_EVALUATION = {"no_grad", "inference_mode", "eval", "set_grad_enabled"}
_NEEDS_WATCHING = {"next", "iter", "islice", "input", "getpass"}


class Reader:
    """Works out effects, following calls into other functions."""

    def __init__(self, namespace: Names, cell: ast.Module, is_optimizer: Callable[[object], bool]):
        self._namespace = namespace
        self._cell = cell
        self._is_optimizer = is_optimizer
        imports = [ast.unparse(node) for node in ast.walk(cell) if isinstance(node, ast.Import | ast.ImportFrom)]
        self._may_use_a_framework = any(map(_FRAMEWORKS.search, imports)) or any(
            name in sys.modules for name in FRAMEWORKS
        )
        self._open: set[ast.AST] = set()
        self._definitions: dict[tuple[object, ...], Effects] = {}

    def of_code(self, nodes: Iterable[ast.AST], names: Names, module: ast.Module) -> Effects:
        self._definitions.clear()
        return self._read(nodes, names, module)

    def of_loop(self, site: Site, names: Names, module: ast.Module) -> Effects:
        self._definitions.clear()
        if site.comprehension:
            position = site.comprehension.generators.index(site.node)  # type: ignore[arg-type]
            return self._comprehension(site.comprehension, position, names, module)
        assert isinstance(site.node, ast.For | ast.While)
        return self._loop(site.node, names, module)

    def of_callable(self, callee: object) -> Effects:
        self._definitions.clear()
        return self._callable(callee, Arguments())

    def of_call(self, callee: object, site: Site | None, names: Names, module: ast.Module) -> Effects:
        """Of the call that the statement is making, with the arguments that it can be seen to pass."""
        self._definitions.clear()
        calls = [node for node in walk_scope(site.header if site else ()) if isinstance(node, ast.Call)]
        name = callee.__func__.__name__ if type(callee) is MethodType and type(callee.__func__) is FunctionType else ""
        same = [node for node in calls if identity(look_up(node.func, names)) == identity(callee)]
        same = same or [node for node in calls if last_name(node.func) == name] or calls[:1]
        return self._callable(callee, arguments_of(same[0], names, module) if same else Arguments())

    def _read(self, nodes: Iterable[ast.AST], names: Names, module: ast.Module) -> Effects:
        effects, pending = Effects(), list(nodes)
        while pending:
            node = pending.pop()
            if isinstance(node, ast.For | ast.While):
                body = self._loop(node, names, module)
                is_inner = isinstance(module, LibraryModule) and only_gathers_gradients(node, body)
                effects.add(body) if is_inner else effects.add_loop(body)
                pending += [*node.orelse, *([node.iter] if isinstance(node, ast.For) else [])]
            elif isinstance(node, Comprehension):
                effects.add_loop(self._comprehension(node, 0, names, module))
            elif not isinstance(node, Definition | ast.Lambda):
                pending += ast.iter_child_nodes(node)
                effects.update |= applies_gradient(node)
                effects.watched |= keeps_an_iterator(node)
                if isinstance(node, ast.Call):
                    effects.add(self._call(node, names, module))
        return effects

    def _loop(self, node: ast.For | ast.While, names: Names, module: ast.Module) -> Effects:
        if isinstance(node, ast.While):
            return self._read([node.test, *node.body], names, module)
        body = self._read(node.body, Without(names, node.target), module)
        body.minor = bool(_PARTS_OF_A_MODEL.search(ast.unparse(node.iter))) or changes_its_items(node)
        return body

    def _comprehension(self, node: Comprehension, at: int, names: Names, module: ast.Module) -> Effects:
        names = Without(names, node.generators[at].target)
        body = self._read(node.generators[at].ifs, names, module)
        if at + 1 < len(node.generators):
            body.add_loop(self._comprehension(node, at + 1, names, module))
        else:
            body.add(self._read(elements(node), names, module))
        body.minor = True
        return body

    def _call(self, node: ast.Call, names: Names, module: ast.Module) -> Effects:
        name, callee = last_name(node.func), look_up(node.func, names)
        effects = Effects(name in _BACKWARD, evaluates=name in _EVALUATION)
        effects.watched = name in _NEEDS_WATCHING and not isinstance(module, LibraryModule)
        if name == "step" and isinstance(node.func, ast.Attribute):
            owner = look_up(node.func.value, names)
            named_otherwise = _NOT_AN_OPTIMIZER.search(ast.unparse(node.func.value))
            effects.update = not named_otherwise if owner is UNKNOWN else self._is_optimizer(owner)
            if effects.update:
                for closure in [*node.args, *(keyword.value for keyword in node.keywords)]:
                    effects.backward |= self._of_callee(closure, Arguments(), names, module).backward
                return effects
        if isinstance(node.func, ast.Attribute) and self._is_a_fit(name, node.func.value, names):
            effects.loops.append(Effects(backward=True, update=True))
        if callee is UNKNOWN or callable(callee) or is_code(callee):
            called = self._of_callee(node.func, arguments_of(node, names, module), names, module)
            # All that matters to the user's code about a library's is whether it trains.
            is_of_no_interest = called.is_a_librarys and not (called.trains or isinstance(module, LibraryModule))
            effects.add(Effects(may_train=called.may_train) if is_of_no_interest else called)
        if callee is UNKNOWN and is_named_like_training(node.func):
            effects.may_train = True
            # As in `study.optimize(objective)`, where the loop has yet to make the study.
            given = [
                self._callable(one, Arguments()) for one in filter(is_code, arguments_of(node, names, module).values())
            ]
            effects.add(combined(one for one in given if one.has_training_loop))
        return effects

    def _of_callee(self, node: ast.expr, arguments: Arguments, names: Names, module: ast.Module) -> Effects:
        callee = look_up(node, names)
        if callee is not UNKNOWN:
            return self._callable(callee, arguments)
        if isinstance(module, LibraryModule):  # which has too many methods of one name
            return self._callable(value_of(node, names, module), arguments)
        return self._by_name(node, arguments, names, module)

    def _is_a_fit(self, method: str, receiver: ast.expr, names: Names) -> bool:
        """A call of a framework's training loop."""
        if not (_FITS.fullmatch(method) or method == "train") or not self._may_use_a_framework:
            return False
        owner = look_up(receiver, names)
        owner = owner if hasattr(type(owner), method) else UNKNOWN  # the name is yet to be rebound
        called = [ast.unparse(receiver)] if owner is UNKNOWN else [base.__name__ for base in type(owner).__mro__]
        is_trainer = any("trainer" in name.lower() for name in called) and not hasattr(type(owner), "forward")
        is_theirs = owner is UNKNOWN or any(_FRAMEWORKS.match(str(base.__module__)) for base in type(owner).__mro__)
        return is_theirs and (is_trainer or method != "train")

    def _by_name(self, node: ast.expr, arguments: Arguments, names: Names, module: ast.Module) -> Effects:
        """For a callee that does not exist yet: whatever the user has defined under that name."""
        effects, name = Effects(), last_name(node)
        if isinstance(node, ast.Lambda):
            return self._read([node.body], names, module)
        arguments = arguments.after(UNKNOWN) if isinstance(node, ast.Attribute) else arguments
        for source in {module, self._cell}:
            for definition in definitions(source).get(name, ()):
                effects.add(self._definition(definition, names, source, arguments))
        if isinstance(node, ast.Attribute):
            for owner in self.user_classes():
                effects.add(self._callable(vars(owner).get(name), arguments))
        return effects

    def user_classes(self) -> Iterator[type]:
        for value in list(self._namespace.values()):
            is_module = type(value) is ModuleType and is_traced_module(value.__name__)
            for member in list(vars(value).values()) if is_module else [value]:
                if issubclass(type(member), type) and is_traced_module(member.__module__):
                    yield member  # type: ignore[misc]

    def _callable(self, callee: object, arguments: Arguments) -> Effects:
        if type(callee) is MethodType:
            return self._callable(callee.__func__, arguments.after(callee.__self__))
        if type(callee) is functools.partial:
            return self._callable(callee.func, arguments.after(*callee.args, **callee.keywords))
        if type(callee) is Result:
            return combined(self._callable(one, arguments) for one in _may_return(callee.callee))
        if type(callee) is Unmade:
            return combined(self._definition(node, callee.names, callee.module, arguments) for node in callee.nodes)
        if type(callee) is FunctionType:
            return self._function(callee, arguments)
        is_class = issubclass(type(callee), type)
        method = inspect.getattr_static(callee if is_class else type(callee), "__init__" if is_class else "__call__", 0)
        if type(method) is not FunctionType:
            return Effects()
        return self._function(method, arguments.after(UNKNOWN if is_class else callee))

    def _function(self, function: FunctionType, arguments: Arguments) -> Effects:
        code, wrapped = function.__code__, function.__dict__.get("__wrapped__")
        if source := find_source(code):
            found: tuple[ast.FunctionDef | ast.Lambda, ast.Module] | None = source.node, source.module
        elif wrapped:
            effects = combined([self._callable(wrapped, arguments)])
            effects.evaluates |= effects.is_a_librarys and _turns_gradients_off(function)
            return effects
        elif is_followable(function):
            found = likely_source(code) if self._may_lead_to_training(function, arguments) else None
        else:
            found = likely_source(code) if code.co_name == "<lambda>" and is_user_file(code.co_filename) else None
        if not found or (is_generator(code) and not (is_followable(function) and only_delegates(found[0]))):
            return Effects()
        names = Without(function.__globals__, None, dict(closure_of(function)))
        effects = self._definition(found[0], names, found[1], arguments)
        if isinstance(found[1], LibraryModule):
            effects.is_a_librarys = True
            # As an objective is given to a search, which may hide it in any object before it calls it.
            given = [one for one in arguments.values() if is_code(one)] if code.co_name != "__init__" else []
            effects.may_train |= any(self._callable(one, Arguments()).has_training_loop for one in given)
        return effects

    def _may_lead_to_training(self, function: FunctionType, arguments: Arguments) -> bool:
        """Whether its package trains, or it is given something that does."""
        if is_of_a_training_package(function):
            return True
        # Asked once, since an object may hold its own methods, as a W&B run does.
        key = function, *map(identity, arguments.values())
        if key in self._definitions:
            return self._definitions[key].may_train
        answer = self._definitions[key] = Effects()
        named = [function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__]
        given = held_by([*arguments.values(), function])
        answer.may_train = any(map(is_of_a_training_package, named)) or any(map(self._may_train, given))
        return answer.may_train

    def _may_train(self, value: object) -> bool:
        if type(value) in (MethodType, functools.partial):
            return False  # their parts are looked at too
        if type(value) is Result and is_of_a_training_package(value.callee):
            return True
        if type(value) is FunctionType and not is_user_file(value.__code__.co_filename):
            wrapped = value.__dict__.get("__wrapped__")
            return is_of_a_training_package(value) or (type(wrapped) is FunctionType and self._may_train(wrapped))
        if type(value) in (FunctionType, Result, Unmade):
            effects = self._callable(value, Arguments())
            return effects.trains or effects.may_train
        own = [base for base in type(value).__mro__ if is_traced_module(base.__module__)]
        methods = [one for base in own for name, one in vars(base).items() if name not in ("forward", "__init__")]
        written = [one for one in methods if type(one) is FunctionType and is_user_file(one.__code__.co_filename)]
        return is_of_a_training_package(value) or any(self._function(one, Arguments([value])).trains for one in written)

    def _definition(
        self, node: ast.FunctionDef | ast.Lambda, outer: Names, module: ast.Module, arguments: Arguments
    ) -> Effects:
        bound = arguments.bound_to(node.args)
        if not isinstance(module, LibraryModule):  # the user's other variables may yet be assigned again
            bound = {name: one for name, one in bound.items() if is_code(one) or name == "self"}
        key = node, *(identity(one) for name, one in bound.items() if name == "self" or is_code(one))
        if node in self._open or (isinstance(module, LibraryModule) and len(self._open) > _DEEPEST):
            return Effects()
        if key not in self._definitions:
            self._open.add(node)
            try:
                body = [*getattr(node, "decorator_list", ()), *body_of(node)]
                self._definitions[key] = self._read(body, Without(outer, node, bound), module)
            finally:
                self._open.discard(node)
        return self._definitions[key]


def only_delegates(generator: ast.FunctionDef | ast.Lambda) -> bool:
    """Whether all that it yields comes through `yield from`. Such a generator often runs to its end in one go."""
    return not any(isinstance(node, ast.Yield | ast.Await) for node in walk_scope(body_of(generator)))


def _turns_gradients_off(wrapper: FunctionType) -> bool:
    return wrapper.__code__.co_name == "decorate_context" and package_of(wrapper) == "torch"


def _may_return(maker: object) -> Iterator[object]:
    """The callables that a call of the user's class or function may give."""
    if issubclass(type(maker), type):
        if type(method := inspect.getattr_static(maker, "__call__", None)) is FunctionType:
            yield MethodType(method, UNKNOWN)
        return
    if type(maker) is FunctionType and (source := find_source(maker.__code__)):
        maker = Unmade([source.node], maker.__globals__, source.module)
    for node in maker.nodes if type(maker) is Unmade else ():
        assert type(maker) is Unmade
        inner = [one for one in walk_scope(body_of(node)) if isinstance(one, ast.FunctionDef | ast.Lambda)]
        yield Unmade(inner, Without(maker.names, node), maker.module)


def trains_when_drawn(reader: Reader, code: CodeType, names: Names) -> bool:
    """Whether a generator with this code takes training steps itself."""
    source = find_source(code)
    effects = reader.of_code(source.node.body, Without(names, source.node), source.module) if source else Effects()
    return effects.trains and (effects.update or any(loop.update for loop in effects.nested()))
