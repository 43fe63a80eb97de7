"""The statements of a cell or function, numbered, with what each reads and binds."""

from __future__ import annotations

import ast
import functools
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

_Part = TypeVar("_Part")
_Result = TypeVar("_Result")
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef

# A generator expression is a loop of its statement only if it is used up on the spot.
_CONSUMERS = {"sum", "list", "tuple", "set", "dict", "min", "max", "sorted", "mean", "fmean", "fsum", "any", "all"}
_ITERATOR_WRAPPERS = {"islice", "zip", "enumerate", "tqdm", "map", "filter", "chain", "takewhile", "batched"}
_OUTPUT = re.compile(
    r"p?print\w*|display\w*|clear_output|write\w*|save\w*|dump\w*|log|log_\w+|to_(csv|json|parquet|pickle)|export\w*"
    r"|add_(scalars?|images?|histogram|text|graph|figure|hparams)|show|plot\w*|imshow|imsave|imwrite|figure"
    r"|debug|info|warn|warning|error|post|put|send\w*|notify\w*|upload\w*|push_to_hub|sleep|system|check_call"
    r"|unlink|rmtree|rmdir|rename|copyfile|copytree|touch|truncate|input"
)
_OUTPUT_OWNERS = {"plt", "sns", "shutil", "subprocess", "requests"}
# Output that does no harm if it is made again.
_ONLY_SHOWS = re.compile(r"p?print\w*|display\w*|clear_output|show|plot\w*|imshow|figure|sleep|savefig")
_ONLY_READS = {"item", "len", "float", "int", "round", "abs", "sum", "mean", "min", "max", "size", "format", "argmax"}
_ONLY_READS |= {"detach", "cpu", "numpy", "tolist", "eq", "time", "perf_counter", "get_last_lr", "isnan", "isfinite"}
_FREES = {"collect", "empty_cache"}
_STRUCTURAL = re.compile(
    r"add_param_group|add_module|register_\w+|remove_parametrizations|(remove_)?(weight|spectral)_norm"
)


@dataclass(eq=False, repr=False)
class Site:
    """A statement, an `except` or `case` clause, or one `for` of a comprehension."""

    index: int
    node: ast.AST
    parent: Site | None
    arm: str  # the part of the parent that holds it
    line: int
    header: list[ast.AST]  # what the site itself evaluates, without the statements under it
    last: int = 0  # the index of the last site under it
    comprehension: Comprehension | None = None
    is_library: bool = False
    # All that is recorded inside a step: a `break`, and what may build an object, until it is seen not to.
    notable: bool = False
    is_watched: bool = False  # in a step, after its update: it needs a restore point

    def holds(self, other: Site) -> bool:
        return self.index <= other.index <= self.last

    def ancestors(self) -> Iterator[Site]:
        site = self.parent
        while site:
            yield site
            site = site.parent

    def child_holding(self, inner: Site) -> Site:
        """The statement of its own body that holds the inner site; that site itself if there is none."""
        return next((site for site in (inner, *inner.ancestors()) if site.parent is self), inner)

    def arm_towards(self, inner: Site) -> str:
        return next((site.arm for site in (inner, *inner.ancestors()) if site.parent is self), "")

    def attributes_read(self, name: str) -> list[list[str]]:
        """The chains of attributes that its header reads from a variable."""
        chains = (dotted(node).split(".") for node in walk_scope(self.header) if isinstance(node, ast.Attribute))
        return [chain[1:] for chain in chains if chain[0] == name]

    @cached_property
    def is_loop(self) -> bool:
        return isinstance(self.node, ast.For | ast.While | ast.comprehension)

    @cached_property
    def is_jump(self) -> bool:
        return isinstance(self.node, ast.Return | ast.Raise | ast.Break | ast.Continue)

    @cached_property
    def is_compound(self) -> bool:
        return isinstance(self.node, ast.For | ast.While | ast.If | ast.With | ast.Try | ast.Match)

    @cached_property
    def in_loop(self) -> bool:
        return any(site.is_loop for site in self.ancestors())

    @cached_property
    def is_conditional(self) -> bool:
        """Whether a pass of the nearest loop may go by without it."""
        for site in self.ancestors():
            if site.is_loop:
                break
            if isinstance(site.node, ast.If | ast.ExceptHandler | ast.match_case):
                return True
        return False

    @cached_property
    def text(self) -> str:
        """The header in a form that ignores layout and comments."""
        match self.node:
            case ast.For(target=target, iter=source) | ast.comprehension(target=target, iter=source):
                return f"for {ast.unparse(target).strip('()')} in {ast.unparse(source)}"
            case ast.While() | ast.If() | ast.With() | ast.Try() | ast.Match() | ast.ExceptHandler() | ast.match_case():
                word = {"ExceptHandler": "except", "match_case": "case"}.get(self.kind, self.kind.lower())
                return f"{word} {', '.join(map(ast.unparse, self.header))}".strip()
        return ast.unparse(self.node)

    @cached_property
    def kind(self) -> str:
        return type(self.node).__name__

    @cached_property
    def reads(self) -> frozenset[str]:
        return frozenset() if isinstance(self.node, ast.FunctionDef) else names_read(self.header)

    @cached_property
    def all_reads(self) -> frozenset[str]:
        return names_read([self.comprehension or self.node])

    @cached_property
    def binds(self) -> frozenset[str]:
        """Names and dotted attributes that the header assigns."""
        return frozenset(names_bound(self.header))

    @cached_property
    def all_binds(self) -> frozenset[str]:
        return frozenset(names_bound([self.node]))

    @cached_property
    def has_call(self) -> bool:
        return any(isinstance(node, ast.Call | ast.ClassDef) for node in walk_scope(self.header))

    @cached_property
    def is_output(self) -> bool:
        """A call made only to show, send or store something, which must not happen twice."""
        if not (isinstance(self.node, ast.Expr) and isinstance(self.node.value, ast.Call)):
            return False
        callee = self.node.value.func
        owner = dotted(callee).split(".")[0]
        if last_name(callee) == "run_line_magic":
            return ast.unparse(self.node.value.args[0]).strip("'") in {"rm", "cp", "mv", "time", "timeit"}
        if self.is_library and last_name(callee).startswith("notify"):
            return False  # its callbacks, which may set things up
        return owner in _OUTPUT_OWNERS or bool(_OUTPUT.fullmatch(last_name(callee)))

    @cached_property
    def writes(self) -> bool:
        """Output that goes elsewhere than to the screen, and would be there twice if it were made again."""
        if not self.is_output:
            return False
        call = self.node.value  # type: ignore[attr-defined]
        is_shown = _ONLY_SHOWS.fullmatch(last_name(call.func)) or dotted(call.func).startswith(("plt.", "sns."))
        return not is_shown or any(keyword.arg == "file" for keyword in call.keywords)

    @cached_property
    def is_atomic(self) -> bool:
        """Whether it has changed nothing if it raises: all but its last act only read."""
        last = self.node.value if isinstance(self.node, ast.Expr) else None
        calls = [node for node in walk_scope(self.header) if isinstance(node, ast.Call)]
        return not (self.is_loop or self.kind == "With") and all(
            last_name(call.func) in (_ONLY_READS | {"append", "print", "zero_grad"} if call is last else _ONLY_READS)
            for call in calls
        )

    @cached_property
    def unbinds(self) -> frozenset[str]:
        """The names and dotted attributes whose objects it lets go of."""
        if isinstance(self.node, ast.Delete):
            targets = [part for one in self.node.targets for part in getattr(one, "elts", [one])]
            return frozenset(filter(None, map(_indexed, targets)))
        return self.binds if isinstance(self.node, ast.Assign | ast.AnnAssign) else frozenset()

    @cached_property
    def frees(self) -> bool:
        """Such as `del model`, `model = None` and `gc.collect()`."""
        match self.node:
            case ast.Delete() | ast.Assign(value=ast.Constant(value=None)):
                return True
            case ast.Expr(value=ast.Call(func=callee, args=[])):
                return last_name(callee) in _FREES
        return False

    @cached_property
    def acts_on(self) -> frozenset[str]:
        """The objects that it assigns items of, or calls a method of for its effect alone."""
        match self.node:
            case ast.Assign(targets=targets):
                nodes: list[ast.AST] = list(targets)
            case ast.AugAssign(target=ast.Subscript() as target):
                nodes = [target]
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):
                nodes = [owner]
            case _:
                return frozenset()
        return frozenset(filter(None, map(_indexed, nodes)))

    @cached_property
    def only_collects(self) -> bool:
        """Such as `losses.append(loss.item())`, which gives no object a name."""
        names = {last_name(node.func) for node in walk_scope(self.header) if isinstance(node, ast.Call)}
        return (
            not self.binds and not self.is_loop and names <= {"append", "item", "len", "float", "print", "sum", "mean"}
        )

    @cached_property
    def only_appends_to(self) -> str:
        """The variable, if it does no more with it than `history["loss"].append(...)`."""
        match self.node:
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr="append"), args=[item])):
                name, keys = (
                    _indexed(owner),
                    [part.slice for part in ast.walk(owner) if isinstance(part, ast.Subscript)],
                )
                return name * (name.isidentifier() and name not in names_read([item, *keys]))
        return ""

    @cached_property
    def needs_no_random_state(self) -> bool:
        """Whether it cannot build anything from random numbers, by the names that it calls."""
        names = {last_name(node.func) for node in walk_scope(self.header) if isinstance(node, ast.Call)}
        match self.node:
            case ast.For(iter=ast.Call(func=ast.Name(id="range"))):
                return names <= {"range", "len"}
            case ast.Expr() | ast.If():
                return not self.binds and names <= _ONLY_READS | {"append", "dict", "eval", "step", "print"}
        return False

    @cached_property
    def asks(self) -> list[tuple[str, str]]:
        """The dotted names whose methods it calls, each with its variable."""
        calls = (node.func for node in walk_scope(self.header) if isinstance(node, ast.Call))
        owners = {dotted(callee.value) for callee in calls if isinstance(callee, ast.Attribute)} - {"self"}
        return [(name, name.partition(".")[0]) for name in sorted(owners)]

    @cached_property
    def only_binds(self) -> bool:
        """Whether it changes no object, and only gives names to new ones."""
        is_to_names = isinstance(self.node, ast.Assign) and all(isinstance(one, ast.Name) for one in self.node.targets)
        return is_to_names and not self.has_call

    @cached_property
    def is_structural(self) -> bool:
        """A call that changes what an object is made of, which restoring its values cannot redo."""
        return any(
            (last_name(call.func) == "remove" and not call.args)
            or "prune." in dotted(call.func)
            or _STRUCTURAL.fullmatch(last_name(call.func))
            for call in walk_scope(self.header)
            if isinstance(call, ast.Call) and (self.kind == "Expr" or "hook" in last_name(call.func))
        )


@dataclass(eq=False, repr=False)
class Scope:
    """A cell or a function."""

    name: str
    body: list[ast.stmt]
    module: ast.Module  # the cell or file that holds it
    signature: str = ""
    is_library: bool = False  # of an installed package
    sites: list[Site] = field(default_factory=list)
    site_of: dict[ast.AST, Site] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._add_block(self.body, None, "body")

    @cached_property
    def loop_binds(self) -> frozenset[str]:
        """The names that the loops assign: their own variables."""
        loops = [site for site in self.sites if site.is_loop and not site.comprehension]
        return frozenset().union(*(site.all_binds for site in loops))

    @cached_property
    def comprehension_variables(self) -> frozenset[str]:
        """The names that only its comprehensions assign."""
        nodes = list(walk_scope(self.body))
        inner = names_bound(node.target for node in nodes if isinstance(node, ast.comprehension))
        captured = [node.name for node in nodes if isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar)]
        return frozenset(inner).difference(names_bound(self.body), captured)

    @cached_property
    def drawn_openly(self) -> frozenset[str]:
        """The names whose draws are counted."""
        nodes = list(walk_scope(self.body))
        sources = [node.iter for node in nodes if isinstance(node, ast.For | ast.comprehension)]
        sources += [source for node in nodes if isinstance(node, ast.Call) for source in drawn_from(node)]
        return frozenset(map(dotted, sources))

    def _add(self, node: ast.AST, parent: Site | None, arm: str, header: list[ast.AST]) -> Site:
        site = Site(len(self.sites), node, parent, arm, getattr(node, "lineno", parent.line if parent else 1), header)
        site.last, site.is_library = site.index, self.is_library
        self.sites.append(site)
        self.site_of[node] = site
        return site

    def _add_block(self, block: Iterable[ast.AST], parent: Site | None, arm: str) -> None:
        for node in block:
            site = self._add(node, parent, arm, _header(node))
            may_build = (isinstance(node, ast.Assign | ast.AnnAssign) and site.has_call) or site.is_structural
            site.notable = isinstance(node, ast.Break) or (may_build and site.is_conditional)
            if isinstance(node, ast.stmt):
                for part in site.header:
                    self._add_comprehensions(part, site)
            if site.is_compound or not isinstance(node, ast.stmt):
                for name in ("body", "handlers", "cases", "orelse", "finalbody"):
                    self._add_block(getattr(node, name, ()), site, name)
            site.last = len(self.sites) - 1

    def _add_comprehensions(self, node: ast.AST, parent: Site, consumed: bool = False) -> None:
        if isinstance(node, Definition | ast.Lambda | ast.AsyncFor | ast.AsyncWith | ast.TryStar):
            return
        if not isinstance(node, Comprehension):
            consumes = isinstance(node, ast.Call) and last_name(node.func) in _CONSUMERS
            for child in ast.iter_child_nodes(node):
                self._add_comprehensions(child, parent, consumes)
        elif (consumed or not isinstance(node, ast.GeneratorExp)) and not any(g.is_async for g in node.generators):
            opened = []
            for generator in node.generators:
                parent = self._add(generator, parent, "comprehension", [generator.iter])
                parent.comprehension = node
                opened.append(parent)
            for element in elements(node):
                self._add_comprehensions(element, parent)
            for site in opened:
                site.last = len(self.sites) - 1


def cached_weakly(analyse: Callable[[_Part], _Result]) -> Callable[[_Part], _Result]:
    """For a function of a site or a node. `functools.cache` would keep each cell's tree after its run."""
    known: weakref.WeakKeyDictionary[_Part, _Result] = weakref.WeakKeyDictionary()

    @functools.wraps(analyse)
    def cached(part: _Part) -> _Result:
        if part not in known:
            known[part] = analyse(part)
        return known[part]

    return cached


def elements(node: Comprehension) -> list[ast.expr]:
    return [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]


def drawn_from(call: ast.Call) -> list[ast.expr]:
    """The leading arguments that, if they are iterators, the call or its result draws from."""
    return (
        call.args[:1]
        if dotted(call.func) == "next"
        else call.args
        if last_name(call.func) in _ITERATOR_WRAPPERS
        else []
    )


def dotted(node: ast.AST) -> str:
    """`a.b.c` for a chain of attributes on a name, else an empty string."""
    if isinstance(node, ast.Name):
        return node.id
    owner = dotted(node.value) if isinstance(node, ast.Attribute) else ""
    return owner and f"{owner}.{last_name(node)}"


def _indexed(node: ast.AST) -> str:
    """`a.b` for `a.b[i][j]`."""
    return _indexed(node.value) if isinstance(node, ast.Subscript) else dotted(node)


def last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Like ast.walk, but stays out of the functions and classes defined there."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, Definition | ast.Lambda):
            pending += ast.iter_child_nodes(node)


def names_read(nodes: Iterable[ast.AST]) -> frozenset[str]:
    found = set()
    for root in nodes:
        for node in ast.walk(root):
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
                found.add(node.id)
            elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                found.add(node.target.id)
    return frozenset(found)


def _header(node: ast.AST) -> list[ast.AST]:
    match node:
        case ast.For():
            return [node.iter]
        case ast.While() | ast.If():
            return [node.test]
        case ast.With():
            return list(node.items)
        case ast.Match():
            return [node.subject]
        case ast.ExceptHandler():
            return [node.type] if node.type else []
        case ast.match_case():
            return [node.pattern]
        case ast.Try():
            return []
    return [node]


def names_bound(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, Definition):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.split(".")[0]
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from filter(None, [dotted(node)])
        elif isinstance(node, Comprehension):
            yield from (part.target.id for part in walk_scope([node]) if isinstance(part, ast.NamedExpr))
        elif not isinstance(node, ast.Lambda):
            yield from names_bound(ast.iter_child_nodes(node))
