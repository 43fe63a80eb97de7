"""What a cell trains, read from its text and from the variables that it names."""

from __future__ import annotations

import ast
import difflib
import types
from collections.abc import Mapping

from .. import _text
from .._errors import BadInput
from .._metrics.collector import looks_like_a_metric
from .._owner import is_user_module
from .._source.effects import Reader
from .._source.functions import nested_code
from .._source.sites import Scope, Site, names_read
from .._state.object_registry import ObjectRegistry
from .._state.objects import kinds, user_code
from .._state.objects.kinds import Kind


class CellOutline:
    """Of a cell that is about to run."""

    def __init__(self, tree: ast.Module, namespace: Mapping[str, object]) -> None:
        scope, reader = Scope("<cell>", tree.body, tree), Reader(namespace, tree, kinds.is_optimizer)
        effects = {site: reader.of_code(site.header, namespace, tree) for site in scope.sites}
        training = [site for site, one in effects.items() if (one.trains or one.update) and site.kind != "FunctionDef"]
        training = training or scope.sites
        end = max(one.last for site in training for one in (site, *site.ancestors()))
        self.rows = tuple(site.text for site in scope.sites[: end + 1] if not _only_reports(site))
        self.in_reach = frozenset(name for name, value in dict(namespace).items() if _can_train(value))
        read = {name for site in training for one in (site, *site.ancestors()) for name in one.reads}
        steps = {
            next((one for one in site.ancestors() if one.is_loop), site) for site in training if effects[site].backward
        }
        read |= {name for site in scope.sites if site.parent in steps and not site.is_compound for name in site.reads}
        made = {
            name
            for site in scope.sites
            if site.has_call and not site.in_loop and not site.is_loop
            for name in site.binds
        }
        self.trains = tuple(sorted(read & ((self.in_reach - scope.loop_binds) | made)))
        bound = {name for site in scope.sites for name in site.all_binds}
        reached = sorted(_behind(read & names_read([tree]) - bound, namespace) - bound)
        self.models = [name for name in reached if kinds.kind_of(namespace[name]) in (Kind.MODULE, Kind.WRAPPER)]
        self.inputs = [name for name in reached if kinds.is_optimizer(one := namespace[name]) or _is_data(one)]
        self.reached = self.models + self.inputs


def _only_reports(site: Site) -> bool:
    return site.is_output or (site.kind in ("Expr", "Pass") and site.only_collects)


def _is_data(value: object) -> bool:
    return kinds.is_loader(value) or kinds.is_dataset(value) or kinds.kind_of(value) in (Kind.TENSOR, Kind.ARRAY)


def _can_train(value: object) -> bool:
    is_function = type(value) is types.FunctionType and any(user_code.functions_of(value))
    is_model = kinds.kind_of(value) in (Kind.MODULE, Kind.WRAPPER)
    return is_function or is_model or kinds.is_optimizer(value) or _is_data(value)


def _behind(names: set[str], namespace: Mapping[str, object]) -> set[str]:
    """With the variables that the functions among them read."""
    found = names & namespace.keys()
    pending = list(found)
    while pending:
        value = namespace[pending.pop()]
        new = user_code.globals_of(value, namespace) - found if kinds.kind_of(value) is Kind.CODE else set()
        found |= new
        pending += new
    return found


def check_metric(metric: str, tree: ast.Module, namespace: dict[str, object]) -> None:
    """Refuse a figure that the code nowhere names, if all the code that trains can be seen."""
    words = {word for node in ast.walk(tree) for _, word in ast.iter_fields(node) if isinstance(word, str)}
    if metric.rpartition(".")[2] in words | {"loss"}:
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
    is_put_together = any(word in metric and word.strip("_/ .") != word and word.strip("_/ .") for word in words)
    if "backward" in words and metric.rpartition(".")[2] not in words and not is_put_together:
        figures = sorted(word for word in words if word.isidentifier() and word.islower() and looks_like_a_metric(word))
        close = difflib.get_close_matches(metric, figures, 12, 0)
        choices = f"It has {_text.names(close, 12)}" if close else f"Record it with `ik.log({metric}=...)`"
        raise BadInput(f"`--best`: this cell has no figure called `{_text.clip(metric)}`. {choices}.")
