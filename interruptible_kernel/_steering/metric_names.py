"""Catches a misspelt `--best` before any training is spent on it."""

from __future__ import annotations

import ast
import difflib
import types

from .. import _text
from .._errors import BadInput
from .._metrics.words import looks_like_a_metric, measure_of, phase_of, split, stem_of
from .._owner import is_user_module
from .._source.functions import nested_code
from .._source.sites import names_read
from .._state.object_registry import ObjectRegistry
from .._state.objects import kinds, user_code
from .._state.objects.kinds import Kind


def check_metric(metric: str, tree: ast.Module, namespace: dict[str, object]) -> None:
    """Refuse a figure that the code nowhere names, if all the code that trains can be seen."""
    words = {word for node in ast.walk(tree) for _, word in ast.iter_fields(node) if isinstance(word, str)}
    functions = {name for name, value in dict(namespace).items() if type(value) is types.FunctionType}
    if metric.rpartition(".")[2] in words - functions | {"loss"}:
        return
    roots = {name: namespace[name] for name in names_read([tree]) & namespace.keys()}
    for value, _, _, _ in ObjectRegistry(namespace).reachable(roots):
        if type(value) is types.ModuleType and is_user_module(value.__name__):
            return
        words |= {value} if type(value) is str else set()
        for function in user_code.functions_of(value if kinds.kind_of(value) is Kind.CODE else type(value)):
            if function.__globals__ is not namespace:
                return
            for code in nested_code(function.__code__):
                constants = [part for one in code.co_consts for part in (one if type(one) is tuple else [one])]
                words |= {
                    *code.co_names,
                    *code.co_varnames,
                    *code.co_cellvars,
                    *(c for c in constants if type(c) is str),
                }
    words -= functions
    is_put_together = any(word in metric and word.strip("_/ .") != word and word.strip("_/ .") for word in words)
    if (
        "backward" in words
        and metric.rpartition(".")[2] not in words
        and not (is_put_together or _may_be_found(metric, words))
    ):
        figures = sorted(word for word in words if word.isidentifier() and word.islower() and looks_like_a_metric(word))
        close = difflib.get_close_matches(metric, figures, 12, 0)
        choices = f"It has {_text.names(close, 12)}. " * bool(close) + "`ik.log(NAME=value)` records any other number"
        raise BadInput(f"`--best`: this cell has no metric called `{_text.clip(metric)}`. {choices}.")


def _may_be_found(metric: str, texts: set[str]) -> bool:
    """As `test_acc` is where a function called `test` prints "Accuracy". Not if a variable has such a name."""
    stem, phase = stem_of(metric), phase_of(metric)
    parts = {part for text in texts for part in split(text)}
    measures = {*map(measure_of, parts), *["acc"] * ("correct" in parts)} - {""}
    is_misspelt = any(text.isidentifier() and (stem_of(text), phase_of(text)) == (stem, phase) for text in texts)
    return measure_of(metric) in measures and phase in {"", *map(phase_of, parts)} and not (phase and is_misspelt)
