"""Chooses, from the source alone, the expressions of a cell or function whose values are worth a look."""

from __future__ import annotations

import ast
import enum
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..._source.sites import Scope, Site, dotted, last_name, names_bound, names_read, walk_scope
from .. import words
from ..labels import bare, labelled_in

_HOLDS_FIGURES = re.compile(r"metric|stats|result|score|eval|valid|test|losses|loss_?dict|logs|(^|_)val($|_)", re.I)
EVALUATES = re.compile(r"eval|valid|test|accuracy|(^|_)val($|_)", re.I)
_NO_MESSAGE = re.compile(r"save|open|dump|path|mkdir|makedirs|load", re.I)
_AVERAGES = {"mean", "average", "fmean", "nanmean", "sum", "avg", "global_avg", "compute", "stack", "tensor", "cat"}


class Use(enum.Enum):
    """What the code does with a value."""

    SHOWS = enum.auto()
    NAMES = enum.auto()  # the value that is shown next
    RETURNS = enum.auto()
    ASSIGNS = enum.auto()
    APPENDS = enum.auto()
    HOLDS = enum.auto()  # it may be a dict of figures
    UPDATES = enum.auto()  # a meter
    TRAINS = enum.auto()  # it is the loss
    DIVIDES = enum.auto()  # the loss by it, to accumulate gradients


@dataclass(eq=False, slots=True)
class Tap:
    """An expression whose value goes through a hook."""

    use: Use
    site: Site
    node: ast.expr
    labels: tuple[str, ...]  # one for each item, if the value is unpacked
    heading: str = ""
    is_minor: bool = False
    named_by: Tap | None = None  # which gives the label, each time
    is_off: bool = False  # it has turned out to give nothing


def taps_in(scope: Scope, wanted: frozenset[str]) -> dict[ast.AST, Tap]:
    """`wanted` are names that count although they are not those of a measure."""
    statements = [site for site in scope.sites if isinstance(site.node, ast.stmt) and not site.is_compound]
    found = [tap for site in statements for tap in _taps_of(site, scope, wanted)]
    # A variable that is shown or returned is read there, when it is complete.
    passed_on = names_read(tap.node for tap in found if tap.use is Use.RETURNS or _is_always_shown(tap))
    passed_on -= wanted
    found = [tap for tap in found if not (tap.use is Use.ASSIGNS and tap.site.binds and tap.site.binds <= passed_on)]
    return {tap.node: tap for tap in reversed(found)}


def _is_one_of_several(name: ast.expr, site: Site) -> bool:
    """Whether the nearest loop goes over the names, as in `for name, value in figures.items()`."""
    loop = next((one.node for one in site.ancestors() if one.is_loop), None)
    return isinstance(loop, ast.For) and not names_read([name]).isdisjoint(names_bound([loop.target]))


def _is_always_shown(tap: Tap) -> bool:
    return tap.use is Use.SHOWS and not tap.site.is_conditional


def _taps_of(site: Site, scope: Scope, wanted: frozenset[str]) -> Iterator[Tap]:
    node, is_in_a_function = site.node, scope.body is not scope.module.body
    calls = [one for one in walk_scope(site.header) if isinstance(one, ast.Call)]
    if not any(_NO_MESSAGE.search(dotted(call.func)) for call in calls):
        for one in (one for part in (node, *_with_their_texts(calls, site, scope)) for one in labelled_in(part)):
            if one.named_by:
                if _is_one_of_several(one.named_by, site):
                    yield (name := Tap(Use.NAMES, site, one.named_by, ("",)))
                    yield Tap(Use.SHOWS, site, one.value, ("",), one.heading, named_by=name)
            elif one.is_a_measure or _is_measured(one.value, site, scope):
                yield Tap(Use.SHOWS, site, one.value, (one.label,), one.heading, not one.is_a_measure)
    match node:
        case ast.Return(value=ast.expr() as value):
            for item in value.elts if isinstance(value, ast.Tuple) else [value]:
                if (
                    label := _label_of(item)
                    or _label_of_a_sum(item, scope)
                    or words.measure_of(scope.name) * (item is value)
                ):
                    yield Tap(Use.RETURNS, site, item, (label,))
                elif isinstance(item, ast.DictComp):  # a helper's would not know its phase, as its caller does
                    yield from [Tap(Use.RETURNS, site, item, ("",))] * bool(words.phase_of(scope.name))
                elif isinstance(item, ast.Dict) or _HOLDS_FIGURES.search(f"{last_name(item)} {scope.name}"):
                    yield Tap(Use.RETURNS, site, item, ("",))
        case ast.Assign(targets=[target], value=value) if not isinstance(value, ast.Constant):
            labels = tuple(map(_text_of, target.elts if isinstance(target, ast.Tuple) else [target]))
            callee = last_name(value.func) if isinstance(value, ast.Call) else ""
            is_final = is_in_a_function and not site.in_loop and not _is_bound_again(site, scope)
            is_an_item = isinstance(target, ast.Subscript) and words.phase_of(labels[0]) not in ("", "train")
            is_a_figure = any(words.measure_of(label) or label in wanted for label in labels)
            may_be_a_dict = len(labels) == 1 and (callee or isinstance(value, ast.Dict | ast.DictComp))
            if is_a_figure and (is_final or is_an_item or EVALUATES.search(callee)):
                yield Tap(Use.ASSIGNS, site, value, labels)
            elif may_be_a_dict and (_HOLDS_FIGURES.search(f"{labels[0]} {callee}") or labels[0] in wanted):
                yield Tap(Use.HOLDS, site, value, labels)
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr=method)) as call):
            yield from _method_taps(site, call, _text_of(owner), method)


def _with_their_texts(calls: list[ast.Call], site: Site, scope: Scope) -> Iterator[ast.Call]:
    """Each `text.format(...)`, as if the string that `text` holds were written in its place."""
    for call in calls:
        if isinstance(call.func, ast.Attribute) and call.func.attr == "format":
            match (binder := last_binder(dotted(call.func.value), site, scope)) and binder.node:
                case ast.Assign(value=ast.Constant(str()) as text) if binder and binder.parent is site.parent:
                    yield ast.Call(ast.Attribute(text, "format"), call.args, call.keywords)


def _method_taps(site: Site, call: ast.Call, owner: str, method: str) -> Iterator[Tap]:
    if method == "append" and len(call.args) == 1:
        if words.measure_of(owner):
            yield Tap(Use.APPENDS, site, call.args[0], (owner,))
        elif (phase := words.phase_of(owner)) and (measure := words.measure_of(_label_of(call.args[0]))):
            yield Tap(Use.APPENDS, site, call.args[0], (f"{phase} {measure}",), phase)
        elif words.is_an_episodes_length(owner):
            yield Tap(Use.APPENDS, site, call.args[0], (owner,), is_minor=True)
        elif isinstance(call.args[0], ast.Dict) or _HOLDS_FIGURES.search(owner):
            yield Tap(Use.APPENDS, site, call.args[0], ("",))
    elif method == "update" and site.in_loop and words.measure_of(owner) and " " not in owner:
        yield Tap(Use.UPDATES, site, call, (owner,))
    elif method == "set_postfix":
        named = [(one.arg, one.value) for one in call.keywords if one.arg]
        for row in (one for one in call.args if isinstance(one, ast.Dict)):
            named += [
                (str(key.value), v) for key, v in zip(row.keys, row.values, strict=True) if type(key) is ast.Constant
            ]
        for label, value in named:
            match value:
                case ast.JoinedStr(values=[ast.FormattedValue(value=number), *_]):
                    value = number
            if words.measure_of(label):
                yield Tap(Use.SHOWS, site, value, (label,))


def _text_of(node: ast.expr) -> str:
    """`history val` for `history["val"]`."""
    if isinstance(node, ast.Subscript):
        texts = (one.value for one in ast.walk(node.slice) if isinstance(one, ast.Constant))
        return " ".join([_text_of(node.value), *(text for text in texts if isinstance(text, str))])
    return dotted(node)


def _label_of(node: ast.expr) -> str:
    """What the names in an expression say that it is."""
    match node := bare(node):
        case ast.BinOp(left=left, op=ast.Div()):
            return "acc" if "correct" in last_name(bare(left)) else _label_of(left)
        case ast.Attribute(value=inner, attr=name) if name in _AVERAGES:
            return _label_of(inner)
        case ast.Call(func=callee, args=arguments) if last_name(callee) in _AVERAGES:
            return _label_of(arguments[0] if arguments else getattr(callee, "value", callee))
        case ast.Call(func=callee):
            return words.measure_of(last_name(callee))
    return text if words.measure_of(text := _text_of(node)) else ""


def _label_of_a_sum(node: ast.expr, scope: Scope) -> str:
    """`loss` for `total / n`, if it is losses that are added to `total`."""
    total = dotted(bare(node.left)) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div) else ""
    added = (site.node.value for site in scope.sites if total in site.binds and isinstance(site.node, ast.AugAssign))
    return words.only(words.measure_of(_label_of(getattr(one, "left", one))) for one in added)


def _is_bound_again(site: Site, scope: Scope) -> bool:
    return any(site.binds & (later.binds | later.acts_on) for later in scope.sites[site.last + 1 :])


def last_binder(name: str, site: Site, scope: Scope) -> Site | None:
    return next((one for one in reversed(scope.sites[: site.index]) if name in one.binds), None)


def _is_measured(value: ast.expr, site: Site, scope: Scope) -> bool:
    """Whether it is taken from a tensor or given by an evaluation, whatever its name."""
    match value:
        case ast.Call(func=callee, args=[inner]) if last_name(callee) in _AVERAGES:
            value = inner
    binder = last_binder(dotted(value), site, scope)
    value = binder.node.value if binder and isinstance(binder.node, ast.Assign) else value
    return isinstance(value, ast.Call) and (last_name(value.func) == "item" or _is_an_evaluation(dotted(value.func)))


def _is_an_evaluation(callee: str) -> bool:
    return words.phase_of(callee) not in ("", "train") and bool(EVALUATES.search(callee))
