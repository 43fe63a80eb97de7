"""Which statements of the set-up made each variable, and which variables come from a random draw.

The set-up may have run before the extension was loaded, so all that is left of it is its text. A draw is known by the
name of the function that it calls. One that is missed here is still found by a checksum, if the run reads it.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .sites import Definition, dotted, last_name, names_bound, names_read, walk_scope

# `set` is here because the order of a set of strings differs between processes, and `next` for a shuffled batch.
_DRAWS = re.compile(
    r"rand\w*|\w*shuffle\w*|permut(ation|ed)|(re)?sample|choices?|\w+_split|\w+(Fold|Split)|(standard_)?normal_?"
    r"|uniform_?|multinomial|bernoulli_?|poisson|dirichlet|binomial|integers|gauss|set|next"
    r"|make_(blobs|circles|classification|moons|regression)"
)
_WRITES = re.compile(r"to_(csv|json|parquet|pickle|feather|hdf)|save(z\w*|txt|_to_disk)?|dump|write\w*")
_CHANGES = re.compile(r"append|extend|insert|add|update|setdefault|pop|remove|clear|sort|reverse|fit\w*|[a-z]\w*_")


@dataclass(frozen=True)
class Lineage:
    """How the set-up made one variable."""

    code: frozenset[int] = frozenset()  # a digest of each statement that led to the variable
    drawn: frozenset[int] = frozenset()  # those of them that drew, or read what was drawn
    draws: frozenset[tuple[int, int]] = frozenset()  # those that drew, with the number of their cell
    sources: frozenset[str] = frozenset()  # the other variables that the statements in `drawn` read
    is_in_a_file: bool = False  # the set-up has also written it to one

    def __or__(self, other: Lineage) -> Lineage:
        return Lineage(
            self.code | other.code, self.drawn | other.drawn, self.draws | other.draws, self.sources | other.sources
        )


@dataclass(frozen=True)
class _Statement:
    """What one statement of the set-up reads, binds and draws."""

    digest: int
    reads: frozenset[str]
    binds: frozenset[str]
    changes: frozenset[str]
    calls: frozenset[str]
    draws: bool


def trace(cells: Sequence[str], names_in: Callable[[str], frozenset[str]]) -> dict[str, Lineage]:
    """`names_in` gives the names that the user's function of some name uses, with those that it calls in turn."""
    found: dict[str, Lineage] = {}
    for number, cell in enumerate(cells):
        for statement in _statements(cell):
            behind = frozenset().union(*map(names_in, statement.calls))
            read = {name: found[name] for name in statement.reads | behind if name in found}
            made = functools.reduce(Lineage.__or__, read.values(), Lineage(frozenset([statement.digest])))
            if statement.draws or any(map(_DRAWS.fullmatch, behind)):
                made |= Lineage(draws=frozenset([(statement.digest, number)]))
            if made.draws:
                sources = frozenset(name for name in statement.reads if name in read and not read[name].draws)
                made |= Lineage(drawn=frozenset([statement.digest]), sources=sources)
            if any(map(_WRITES.fullmatch, statement.calls)):
                found |= {
                    name: dataclasses.replace(read[name], is_in_a_file=True) for name in statement.reads & read.keys()
                }
            for changed in [found[name] for name in statement.changes & found.keys()]:
                found |= _with_a_change(found, changed, statement.digest)
            found |= dict.fromkeys(statement.binds | (statement.changes & found.keys()), made)
    return found


def _with_a_change(found: dict[str, Lineage], changed: Lineage, digest: int) -> dict[str, Lineage]:
    """What was made from an object may be a view of it, and so change with it."""
    own = frozenset([digest])
    made = {name: one for name, one in found.items() if one.code >= changed.code}
    return {name: one | Lineage(own, own if one.draws else frozenset()) for name, one in made.items()}


def changed_in_place(nodes: Sequence[ast.AST]) -> frozenset[str]:
    """The variables whose objects the code can be seen to change."""
    targets: list[ast.AST] = []
    for node in walk_scope(nodes):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            targets.append(node)
        elif isinstance(node, ast.AugAssign):
            targets.append(node.target)
        elif isinstance(node, ast.Call):
            name = last_name(node.func)
            is_told_to = any(keyword.arg == "inplace" for keyword in node.keywords)
            targets += [node.func] if isinstance(node.func, ast.Attribute) and _changes(name, is_told_to) else []
            targets += node.args[:1] if name == "shuffle" else []
    return frozenset(filter(None, map(_root, targets)))


def _changes(method: str, is_told_to: bool) -> bool:
    return is_told_to or bool(_CHANGES.fullmatch(method))


@functools.lru_cache(maxsize=1024)
def _statements(cell: str) -> list[_Statement]:
    try:
        return [_described(node) for node in _flattened(ast.parse(cell).body)]
    except (SyntaxError, ValueError):  # the cell never ran
        return []


def _flattened(block: list[ast.stmt]) -> Iterator[ast.AST]:
    for node in block:
        if isinstance(node, ast.If | ast.With | ast.Try):
            yield from getattr(node, "items", ())
            yield from _flattened([part for arm in ("body", "orelse", "finalbody") for part in getattr(node, arm, ())])
        else:
            yield node


def _described(node: ast.AST) -> _Statement:
    digest = zlib.crc32(ast.unparse(node).encode(errors="replace"))
    binds = frozenset(name for name in names_bound([node]) if "." not in name)
    is_class = isinstance(node, ast.ClassDef)
    if isinstance(node, Definition) and not is_class:
        return _Statement(digest, frozenset(), binds, frozenset(), frozenset(), draws=False)
    run = [part for part in node.body if not isinstance(part, Definition)] if isinstance(node, ast.ClassDef) else [node]
    parts = list(walk_scope(run))
    calls = [part for part in parts if isinstance(part, ast.Call)]
    in_order = {one for call in calls if last_name(call.func) in ("sorted", "len") for one in _through_list(call.args)}
    draws = any(_draws(part) for part in parts if part not in in_order)
    names = frozenset(last_name(call.func) for call in calls)
    return _Statement(digest, names_read(run), binds, changed_in_place(run), names, draws)


def _through_list(arguments: list[ast.expr]) -> Iterator[ast.expr]:
    for argument in arguments:
        is_call = isinstance(argument, ast.Call)
        name = last_name(argument.func) if isinstance(argument, ast.Call) else ""
        if name == "list":
            yield from _through_list(getattr(argument, "args", []))
        elif name == "set" or not is_call:
            yield argument


def _draws(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.SetComp)
    seeds = [keyword.value for keyword in node.keywords if keyword.arg in ("random_state", "seed")]
    if any(isinstance(seed, ast.Constant) and seed.value is not None for seed in seeds):
        return False
    name = last_name(node.func)
    return bool(_DRAWS.fullmatch(name)) or ("random." in dotted(node.func) and name.islower() and "seed" not in name)


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""
