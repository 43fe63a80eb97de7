"""Finds the numbers in a message, and what the text before each one calls it."""

from __future__ import annotations

import ast
import re
import string
from collections.abc import Iterator
from typing import NamedTuple

from . import words

_Piece = str | ast.expr
_CONVERSIONS = {"item", "float", "detach", "cpu", "numpy", "tolist", "round", "data"}
_PERCENT_FIELD = re.compile(r"%%|%[-+ #0]*\d*(?:\.\d+)?[a-zA-Z]")
_SEPARATOR = re.compile(r"[|,;\t\n\[\]>]|\s-+\s|\.\s")
_SHORT_LABEL = re.compile(r"\s*([A-Za-z][\w()/]*(?: [A-Za-z]\w*)?)\s*[:=]\s*")
_NO_FIGURE = re.compile(
    r"time|epoch|step|iter|batch|lr|rate|sec|mem|best|num|count|size|idx|seed|label|pred|class", re.I
)
_LONGEST_LABEL = 5  # words


class Labelled(NamedTuple):
    """A value in a message."""

    value: ast.expr
    label: str
    is_a_measure: bool  # its label has a word such as "loss"
    heading: str  # the phase that the message last named
    named_by: ast.expr | None = None  # in place of a label, as in `f"{name}: {value}"`


def bare(node: ast.expr) -> ast.expr:
    """Without what only changes its type, or makes it a percentage."""
    match node:
        case ast.Call(func=ast.Name(id="float" | "round"), args=[inner, *_]):
            return bare(inner)
        case ast.Call(func=ast.Attribute(value=inner, attr=name)) | ast.Attribute(value=inner, attr=name):
            return bare(inner) if name in _CONVERSIONS else node
        case ast.BinOp(ast.Constant(100), ast.Mult(), inner) | ast.BinOp(inner, ast.Mult(), ast.Constant(100)):
            return bare(inner)
    return node


def labelled_in(node: ast.AST) -> Iterator[Labelled]:
    """Of the messages in a statement, and of `print`'s arguments, which make one."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "print":
        yield from _labelled([piece for part in node.args for piece in (*(_pieces(part) or [part]), " ")])
    elif isinstance(node, ast.expr) and (pieces := _pieces(node) or _logged(node)):
        yield from _labelled(pieces)
    elif isinstance(node, ast.Call | ast.Expr | ast.Assign | ast.AugAssign | ast.keyword):
        for child in ast.iter_child_nodes(node):
            yield from labelled_in(child)


def _pieces(node: ast.expr) -> list[_Piece]:
    """The texts and the values, in the order in which they are shown. None, if it is no message."""
    match node:
        case ast.Constant(value=str(text)):
            return [text]
        case ast.JoinedStr(values=values):
            return [
                piece for one in values for piece in ([one.value] if type(one) is ast.FormattedValue else _pieces(one))
            ]
        case ast.Call(func=ast.Name(id="str"), args=[value]):
            return [value]
        case ast.BinOp(op=ast.Add()) if (left := _pieces(node.left)) and (right := _pieces(node.right)):
            return left + right
        case ast.BinOp(left=ast.Constant(value=str(text)), op=ast.Mod(), right=right_side):
            return _filled_by_percent(text, right_side.elts if isinstance(right_side, ast.Tuple) else [right_side])
        case ast.Call(func=ast.Attribute(value=ast.Constant(value=str(text)), attr="format")):
            return _filled_by_format(text, node)
    return []


def _logged(node: ast.expr) -> list[_Piece]:
    """`logging` fills a message in by itself."""
    match node:
        case ast.Call(func=ast.Attribute(attr="debug" | "info" | "warning"), args=[ast.Constant(str(text)), *values]):
            return _filled_by_percent(text, values)
    return []


def _filled_by_percent(text: str, values: list[ast.expr]) -> list[_Piece]:
    fields = _PERCENT_FIELD.findall(text)
    if len(fields) - fields.count("%%") != len(values) or any(isinstance(one, ast.Starred) for one in values):
        return []
    remaining, (first, *texts) = iter(values), _PERCENT_FIELD.split(text)
    pieces: list[_Piece] = [first]
    for field, after in zip(fields, texts, strict=True):
        pieces += ["%" if field == "%%" else next(remaining), after]
    return pieces


def _filled_by_format(text: str, call: ast.Call) -> list[_Piece]:
    values = {str(place): one for place, one in enumerate(call.args)} | {
        str(one.arg): one.value for one in call.keywords
    }
    try:
        parts = list(string.Formatter().parse(text))
    except ValueError:
        return []
    if any(isinstance(one, ast.Starred) for one in call.args) or any("{" in (part[2] or "") for part in parts):
        return []
    pieces: list[_Piece] = []
    for place, (before, field, _, _) in enumerate(part for part in parts if part[1] is not None):
        pieces += [before, values.get(field or str(place), "?")]
    return pieces + [part[0] for part in parts if part[1] is None]


def _labelled(pieces: list[_Piece]) -> Iterator[Labelled]:
    texts, values = [""], []
    for piece in pieces:
        if isinstance(piece, str):
            texts[-1] += piece
        else:
            texts.append("")
            values.append(piece)
    heading = measure = unfinished = ""
    previous: ast.expr | Labelled | None = None
    for value, before, after in zip(values, texts, texts[1:], strict=False):
        heading, tail = words.phase_of(before) or heading, _SEPARATOR.split(before)[-1]
        label = _label_in(tail)
        if not label and unfinished and re.fullmatch(r"[\w ]*[:=]\s*|/|\s*\(", before):
            label = unfinished  # "Accuracy: 9/10 (90%)", and "Loss after 5 batches: 0.3"
        elif not label and measure and words.phase_of(tail) and not words.stem_of(tail):
            label = f"{words.phase_of(tail)} {measure}"  # "Loss train 0.2 valid 0.3"
        is_a_count = after.startswith("/") or before == "/"
        is_a_sentence = not label and re.search(r"\b(after|at|in) (\w+ )?$", tail) and words.measure_of(tail)
        unfinished = label * is_a_count or (words.measure_of(tail) if is_a_sentence else "")
        found = None
        if label and not is_a_count:
            measure, found = words.measure_of(label), Labelled(value, label, True, heading)
        elif not is_a_count and (short := _SHORT_LABEL.fullmatch(tail)) and not _NO_FIGURE.search(tail):
            found = Labelled(value, short[1], False, heading)
        elif isinstance(previous, Labelled) and not previous.is_a_measure and previous.label and before == " / ":
            found = Labelled(value, f"{previous.label} (2)", False, heading)  # "D(G(z)): 0.5 / 0.4"
        elif isinstance(previous, ast.expr) and before.strip() in (":", "=") and _comes_first(previous, value):
            found = Labelled(value, "", False, heading, previous)
        if found:
            yield found
        # After "Epoch " comes a number, and not a name.
        previous = found or (None if tail.strip(" (")[-1:].isalpha() and not words.phase_of(tail) else value)


def _comes_first(one: ast.expr, other: ast.expr) -> bool:
    """Whether it is worked out first, which the arguments of `format` need not be."""
    return (one.lineno, one.col_offset) < (other.lineno, other.col_offset)


def _label_in(text: str) -> str:
    """The words that name a measure, if the text ends with them."""
    text = text.rstrip(" :=(")
    text = text if words.measure_of(text.rpartition(":")[2]) == "" else text.rpartition(":")[2]
    measure, found = words.measure_of(text), words.split(text)
    if not measure:
        return ""
    last = max(place for place, word in enumerate(found) if words.is_a_measure(word))
    after = [word for word in found[last + 1 :] if word != "is"]
    if after[:1] in (["of"], ["on"]) and (phase := words.phase_of(" ".join(after))):
        return f"{phase} {measure}"  # "Accuracy on the test images"
    if (
        len(after) > 1
        or {"after", "at", "in", "of", "for", "from", "to", "by"} & {*after}
        or "".join(after).endswith("ed")
    ):
        return ""
    return " ".join(found) if len(found) <= _LONGEST_LABEL else f"{words.phase_of(text)} {measure}".strip()
