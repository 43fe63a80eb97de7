"""How the notebook differs from a checkpoint: what does not fit, what makes a resume approximate, what is an edit."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _text
from .._errors import ResumeRefused
from .._owner import is_user_class
from . import fingerprint, kinds, sharded
from .encode import Node
from .graph import Graph
from .marks import NOT_A_SETTING, Mark, same, setting

_LENGTH_OR_LOGGING = re.compile(r"epoch|steps|iters|iterations|patience|print|log|verbose|every|interval", re.I)
_SEED = re.compile(r"seed|random_state", re.I)
_BOOKKEEPING = re.compile(r"_.*|last_epoch|training|initial_lr|base_lrs|best|num_bad_epochs")


@dataclass
class Report:
    misfits: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # why the resume is approximate
    edits: list[str] = field(default_factory=list)  # the user's changes, which are kept
    overrides: list[str] = field(default_factory=list)
    restored: list[str] = field(default_factory=list)  # small data that the set-up made differently this time

    def refuse_misfits(self) -> None:
        if self.misfits:
            raise ResumeRefused(f"The checkpoint does not fit the notebook's objects:{_text.bullets(self.misfits, 6)}")

    def misfit_tensor(self, path: str, saved: torch.Tensor, live: torch.Tensor) -> None:
        self.misfits.append(f"`{path}` was {_described(saved)} and is now {_described(live)}")

    def other_class(self, path: str, saved: str, live: Any) -> Any:
        message = f"`{path}` was a {saved} and is now a {type(live).__name__}"
        if isinstance(live, torch.optim.Optimizer):
            self.misfits.append(f"{message} (`--exclude {path}` resumes without it)")
        else:
            self.reasons.append(message)
        return live

    def check_module(self, graph: Graph, node: Node, live: torch.nn.Module, path: str, *, strict: bool) -> None:
        for group in ("_parameters", "_buffers", "_modules"):
            present = dict(vars(live)[group].items())
            saved = {name: node["fields"][name] for name in node.get(group, ())}
            for name in sorted(present.keys() | saved.keys()):
                part, reference = present.get(name), saved.get(name)
                saved_node = graph.nodes[reference[0]] if reference else {}
                if "origin" not in saved_node and reference and not strict:
                    continue  # the run itself added or replaced it
                if (part is None) != (reference is None) and not (group == "_buffers" and name in saved):
                    self.misfits.append(f"`{path}.{name}` is {'gone' if part is None else 'not in the checkpoint'}")
                elif "tensor" in saved_node and part is not None and not kinds.is_lazy(part):
                    tensor = graph.tensors[saved_node["tensor"]]
                    if (tensor.shape, tensor.dtype) != (part.shape, part.dtype):
                        self.misfit_tensor(f"{path}.{name}", tensor, part)
        was, now = node["cls"].rpartition(":")[2].rpartition(".")[2], sharded.own_class(live).__name__
        if was != now and f"Lazy{was}" != now:
            self.reasons.append(f"`{path}` was a {was} and is now a {now}")

    def check_input(self, node: Node, mark: Mark | None, live: object, path: str) -> bool:
        if mark and mark.digest is not None and mark.is_unchanged():
            digest = mark.digest
        else:
            digest = fingerprint.digest(live, fingerprint.THOROUGH)
        if digest != node["digest"]:
            name = node["origin"].rpartition("#")[2] or path
            self.reasons.append(f"`{name}` is missing" if live is None else f"`{name}` holds other data than it did")
        return bool(digest == node["digest"])

    def merge_settings(
        self, graph: Graph, node: Node, saved: dict[str, Any], mark: Mark, path: str, *, overrides: bool
    ) -> dict[str, Any]:
        """The settings that the user has edited and the run had left alone, with their live values."""
        kept, live = {}, mark.get()
        present, was = kinds.parts(live, mark.kind), node.get("was", {})
        for name, now in mark.settings.items():
            where = f"{path}[{name!r}]" if isinstance(live, dict) else f"{path}.{name}"
            value = _saved_setting(graph, saved[name]) if name in saved else NOT_A_SETTING
            first = was.get(name, value)
            if first is NOT_A_SETTING:
                if name not in saved and name in present and not overrides:
                    kept[name] = present[name]
            elif same(first, now):
                continue
            elif overrides or name in was or name == "training" or _SEED.search(name):
                if (
                    overrides
                    and not _BOOKKEEPING.fullmatch(name)
                    and ".defaults" not in path
                    and "._" not in path
                    and not same(value, now)
                ):
                    self.override(where, now, value)
            elif name in present:
                kept[name] = present[name]
                is_users = isinstance(live, dict) or is_user_class(type(live)) or type(live).__name__.endswith("space")
                if not name.startswith("_") and "._" not in path and (is_users or not isinstance(now, str)):
                    self.edit(where, first, now, is_length=bool(_LENGTH_OR_LOGGING.search(name)))
        return kept

    def edit(self, name: str, before: object, now: object, *, is_length: bool) -> None:
        is_harmless = is_length or bool(_LENGTH_OR_LOGGING.search(name.rpartition(".")[2])) or isinstance(now, str)
        (self.edits if is_harmless else self.reasons).append(f"`{name}` was {_shown(before)} and is now {_shown(now)}")

    def override(self, name: str, yours: object, saved: object) -> None:
        self.overrides.append(
            f"`{name}` is {_shown(saved)} from the checkpoint, not your {_shown(yours)}. "
            f"To keep yours: pause, run `{name} = {_shown(yours)}`, then `%train resume`"
        )

    def override_variable(self, name: str, yours: object, saved: object) -> None:
        self.overrides.append(
            f"`{name}` is {_shown(saved)} from the checkpoint, not your {_shown(yours)}. "
            f"To keep yours, resume with `--exclude {name}`"
        )

    def verdict(self) -> str:
        text = f"approximate, because:{_text.bullets(self.reasons)}" if self.reasons else "exact."
        if self.restored:
            text += (
                f"\nThe set-up made {_text.names(self.restored)} differently this time; the run goes on with its own."
            )
        if self.edits:
            text += f"\nYour changes apply from here on:{_text.bullets(self.edits)}"
        return text + (f"\nThe checkpoint overrides:{_text.bullets(self.overrides)}" if self.overrides else "")

    def load_state(self, live: Any, state: object, path: str) -> None:
        try:
            live.load_state_dict(state)
        except Exception as error:
            self.reasons.append(f"`{path}` refused its state: {type(error).__name__}: {_text.clip(str(error), 200)}")


def is_seed(name: str) -> bool:
    return bool(_SEED.search(name))


def _saved_setting(graph: Graph, saved: Any) -> Any:
    if type(saved) is not list:
        return setting(saved)
    node = graph.nodes[saved[0]]
    return setting(node.get("items", ())) if node.get("cls") in ("builtins:list", "builtins:tuple") else NOT_A_SETTING


def _described(tensor: torch.Tensor) -> str:
    return f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"


def _shown(value: object) -> str:
    return _text.clip(repr(value), 60)
