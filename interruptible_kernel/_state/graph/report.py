"""How the notebook differs from a checkpoint: what does not fit, what makes a resume approximate, what is an edit."""

from __future__ import annotations

import collections
import copy
import re
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ... import _text
from ..._devices import backends
from ..._errors import ResumeRefused
from ..._owner import is_user_class
from .. import fingerprint, settings
from ..checksum import has_checksum, is_by_columns
from ..object_registry import TrackedObject, maker
from ..objects import kinds, members, sharded
from ..objects.looking import is_a
from ..settings import NOT_A_SETTING, same, setting
from ..walk import variable_of
from .graph import Graph
from .nodes import MODULE_TABLES, Node, Saved

_CHANGE_BACK = "For an exact resume, change it back"
_A_DAY = 86_400
_SUITS_A_DEVICE = ("capturable", "fused", "foreach", "pin_memory")
_UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}")
_BOOKKEEPING = re.compile(r"_(?!milestones).*|last_epoch|training|initial_lr|base_lrs|best|num_bad_epochs")


class Difference(NamedTuple):
    """A setting that the user has changed."""

    path: str
    before: object
    now: object

    def __str__(self) -> str:
        before = "something else" if self.before is NOT_A_SETTING else _shown(self.before)
        return f"`{self.path}` was {before} and is now {_shown(self.now)}"


class GroupOverride(NamedTuple):
    """An override of a setting in an optimizer's parameter group."""

    group: int  # its id
    key: str
    yours: object
    text: str

    def is_of(self, key: str) -> bool:
        """Whether it is that setting, or one that a scheduler works out from it."""
        return self.key == key or self.key.endswith(f"_{key}")


@dataclass
class ResumeReport:
    """Collects the differences during one resume or load, and words them."""

    misfits: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)  # why the resume is approximate
    edits: list[str] = field(default_factory=list)  # the user's changes, which are kept
    overrides: list[str] = field(default_factory=list)
    group_overrides: list[GroupOverride] = field(default_factory=list)  # those of them that `--set` may apply
    differences: list[Difference] = field(default_factory=list)  # the settings among the edits and the reasons
    restored: list[str] = field(default_factory=list)  # small data that the set-up made differently this time
    notes: list[str] = field(default_factory=list)
    # The set-up's variables whose code is as it was, and whether each was drawn by chance.
    unedited: dict[str, bool] = field(default_factory=dict)
    is_same_python: bool = True
    has_moved: bool = False  # to another device

    def refuse_misfits(self) -> None:
        if self.misfits:
            raise ResumeRefused(f"The checkpoint does not fit the notebook's objects:{_text.bullets(self.misfits, 6)}")

    def misfit_tensor(self, path: str, saved: torch.Tensor, live: torch.Tensor) -> None:
        self.misfits.append(f"`{path}` was {_described(saved)} and is now {_described(live)}")

    def other_class(self, path: str, saved: str, live: object) -> object:
        message = f"`{path}` was a {saved} and is now a {type(live).__name__}"
        if isinstance(live, torch.optim.Optimizer):
            self.misfits.append(f"{message} (`--exclude {path}` resumes without it)")
        else:
            self.reasons.append(f"{message}. {_CHANGE_BACK}")
        return live

    def check_module(
        self, graph: Graph, node: Node, live: torch.nn.Module, path: str, *, strict: bool, but_not: Collection[str] = ()
    ) -> None:
        for group in MODULE_TABLES:
            present = dict(vars(live)[group].items())
            saved = {name: node["fields"][name] for name in node.get(group, ())}
            for name in sorted(present.keys() | saved.keys()):
                part, reference = present.get(name), saved.get(name)
                saved_node = graph.node(reference)
                if "origin" not in saved_node and reference and not strict:
                    continue  # the run itself added or replaced it
                if name in but_not or (part is None and name in node.get("new", ())):
                    continue
                if (part is None) != (reference is None) and not (group == "_buffers" and name in saved):
                    self.misfits.append(f"`{path}.{name}` is {'gone' if part is None else 'not in the checkpoint'}")
                elif "tensor" in saved_node and part is not None and not kinds.is_lazy(part):
                    tensor = graph.tensors[saved_node["tensor"]]
                    if (tensor.shape, tensor.dtype) != (part.shape, part.dtype):
                        self.misfit_tensor(f"{path}.{name}", tensor, part)
        was, now = node["cls"].rpartition(":")[2].rpartition(".")[2], sharded.own_class(live).__name__
        if was != now and f"Lazy{was}" != now:
            self.reasons.append(f"`{path}` was a {was} and is now a {now}. {_CHANGE_BACK}")

    def check_input(self, node: Node, tracked: TrackedObject | None, live: object, path: str) -> bool:
        """By the checksum taken when it was first tracked. That it has not changed since is checked on arrival."""
        if tracked and "sum" in node:
            tracked.sum_as(node["sum"])
        if "sum" not in node:
            is_same = (
                fingerprint.digest(tracked.items or live if tracked else live, fingerprint.THOROUGH) == node["digest"]
            )
        elif tracked and tracked.is_input and tracked.digest == node["sum"] and not tracked.has_changed:
            is_same = True
        elif (is_same := has_checksum(list(live) if isinstance(live, list) else live, node["sum"])) and tracked:
            tracked.is_input, tracked.by_columns = True, is_by_columns(node["sum"])
            tracked.stamp(live)
        if not is_same:
            self.other_data(node["origin"].rpartition("#")[2] or path, is_missing=live is None)
        return bool(is_same)

    def other_data(self, name: str, *, is_missing: bool = False) -> None:
        self.reasons.append(
            f"`{name}` is missing. Run the cell that makes it"
            if is_missing
            else f"`{name}` holds other data than it did. Use the same data, and seed whatever draws it"
        )

    def merge_settings(
        self,
        graph: Graph,
        node: Node,
        saved: Mapping[str, Saved],
        tracked: TrackedObject,
        path: str,
        *,
        overrides: bool,
    ) -> dict[str, object]:
        """The settings that the user has edited and the run had left alone, with their live values."""
        kept, live = {}, tracked.get()
        present, was = members.parts(live, tracked.kind), node.get("was", {})
        for name, now in tracked.settings.items():
            where = f"{path}[{name!r}]" if isinstance(live, dict) else f"{path}.{name}"
            value = _saved_setting(graph, saved[name]) if name in saved else NOT_A_SETTING
            first = was.get(name, value)
            if first is NOT_A_SETTING:
                if name in present and name not in node.get("gone", ()) and not overrides:
                    if name not in saved:
                        kept[name] = present[name]
                    elif now is None and self._was_an_object(node, name, tracked):
                        kept[name] = None
                        self.reasons.append(f"`{where}` is now None. {_CHANGE_BACK}")
            elif same(first, now) or _is_made_up(tracked, first, now):
                continue
            elif self.has_moved and (name in _SUITS_A_DEVICE or backends.parse(now)) and name in present:
                kept[name] = present[name]
            elif self._is_by_chance(tracked, name, first, now) and not overrides:
                is_a_time = type(now) is float and abs(now - time.time()) < _A_DAY
                self.restored += [where] * (not (name.startswith("_") or is_a_time))
            elif overrides or name in was or name == "training" or settings.is_seed(name):
                if (
                    overrides
                    and not _BOOKKEEPING.fullmatch(name)
                    and ".defaults" not in path
                    and not is_inner_part(path)
                    and not same(value, now)
                ):
                    self.override(where, now, value)
                    if is_a(live, dict) and "params" in live:
                        self.group_overrides.append(GroupOverride(id(live), name, now, self.overrides[-1]))
            elif name in present:
                kept[name] = present[name]
                self._name_the_edit(tracked, name, where, first, now)
        for name in (tracked.others or frozenset()) & saved.keys() & present.keys() if not overrides else ():
            if saved[name] is None and self._was_an_object(node, name, tracked) and name not in node.get("cleared", ()):
                kept[name] = present[name]
                self.reasons.append(f"`{path}.{name}` was None and is now {_label(present[name])}. {_CHANGE_BACK}")
        if is_a(live, dict) and not overrides and self.is_edited(tracked):
            for name in sorted((tracked.others or frozenset()) & present.keys() - {*saved, *node.get("gone", ())}):
                kept[name] = present[name]
                self.edits.append(f"`{path}[{name!r}]` is new")
        return kept

    def _was_an_object(self, node: Node, name: str, tracked: TrackedObject) -> bool:
        """Whether a part that is None on one side only is the user's edit."""
        is_new = name in node.get("new", ()) or name in node.get("was", ())
        return not is_new and not name.startswith(("_", "<")) and self.is_edited(tracked)

    def is_edited(self, tracked: TrackedObject) -> bool:
        """Whether the code that made it is known to have changed."""
        return bool(maker(tracked.origin)) or (bool(self.unedited) and variable_of(tracked.origin) not in self.unedited)

    def _is_by_chance(self, tracked: TrackedObject, name: str, first: object, now: object) -> bool:
        """The same code gave another number: a draw or the time, unless it looks as if it came from a settings file."""
        if (
            maker(tracked.origin)
            or variable_of(tracked.origin) not in self.unedited
            or isinstance(now, str)
            or type(first) is not type(now)
        ):
            return False
        is_drawn = self.unedited[variable_of(tracked.origin)] and not settings.is_length(name)
        return not settings.is_typed(first, now) or (
            is_drawn and (name.startswith("_") or is_user_class(type(tracked.get())))
        )

    def _name_the_edit(self, tracked: TrackedObject, name: str, where: str, first: object, now: object) -> None:
        live = tracked.get()
        is_users = isinstance(live, dict) or is_user_class(type(live)) or type(live).__name__.endswith("space")
        is_private = name.startswith("_") or "._" in where
        is_length = settings.is_length(name)
        if is_private and not (is_user_class(type(live)) and not isinstance(now, str)):
            return  # it follows from a public setting, which is named
        if not isinstance(now, str):
            self.edit(where, first, now, is_length=is_length)
        elif is_users or self.is_edited(tracked) or not self.unedited:
            is_a_choice = isinstance(live, torch.nn.Module) and not re.search("name|path|dir|file|device", name)
            self.edit(where, first, now, is_length=is_length, counts=is_a_choice)

    def edit(self, name: str, before: object, now: object, *, is_length: bool, counts: bool = False) -> None:
        """Text is taken for a name or a path, unless it `counts`."""
        is_harmless = is_length or settings.is_length(name.rpartition(".")[2])
        self.differences.append(Difference(name, before, now))
        text = str(self.differences[-1])
        if is_harmless or (isinstance(now, str) and not counts):
            self.edits.append(text)
        else:
            self.reasons.append(f"{text}. {_CHANGE_BACK}")

    def other_object(self, path: str, before: str, now: str) -> None:
        self.reasons.append(f"`{path}` was {before} and is now {now}. {_CHANGE_BACK}")

    def override_value(self, path: str, yours: object, saved: object) -> None:
        self.overrides.append(f"`{path}` is {_shown(saved)} from the checkpoint, not your {_shown(yours)}")

    def override(self, name: str, yours: object, saved: object) -> None:
        advice = f"To keep yours: pause, run `{name} = {_shown(yours)}`, then `%train resume`"
        if name.endswith(".T_max"):  # each rate comes from the one before, which may be 0
            advice = (
                f"To use yours, start afresh: a cosine cannot be stretched part-way, and past {_shown(saved)} it "
                "rises again"
            )
        self.overrides.append(f"`{name}` is {_shown(saved)} from the checkpoint, not your {_shown(yours)}. {advice}")

    def withdraw(self, overrides: Collection[GroupOverride]) -> None:
        """They are named in another way."""
        texts = {override.text for override in overrides}
        self.overrides = [text for text in self.overrides if text not in texts]

    def changed_objects(self) -> list[str]:
        """The reasons that come from the user's edits, without their advice."""
        own = (why for why in self.reasons if why.startswith("`"))
        return [why.removesuffix(f". {_CHANGE_BACK}") for why in own if why.endswith(_CHANGE_BACK)]

    def override_variable(self, name: str, yours: object, saved: object) -> None:
        self.overrides.append(
            f"`{name}` is {_shown(saved)} from the checkpoint, not your {_shown(yours)}. "
            f"To keep yours, resume with `--exclude {name}`"
        )

    def verdict(self) -> str:
        text = f"approximate, because:{_text.bullets(self.reasons)}" if self.reasons else "exact."
        if self.restored:
            names = _text.names(dict.fromkeys(self.restored))
            text += f"\nThe set-up made {names} differently this time. Using the checkpoint's values."
        text += "".join(f"\n{note}" for note in self.notes)
        if self.edits:
            text += f"\nYour changes apply from here on:{_text.bullets(self.edits)}"
        return text + (f"\nThe checkpoint overrides:{_text.bullets(self.overrides)}" if self.overrides else "")

    def load_state(self, live: Any, state: object, path: str) -> None:
        try:
            live.load_state_dict(_copied(state))
        except Exception as error:
            self.reasons.append(f"`{path}` refused its state: {type(error).__name__}: {_text.clip(str(error), 200)}")


def is_inner_part(path: str) -> bool:
    """Private to an optimizer or scheduler, unlike what a scheduler of schedulers was given, and their rates."""
    return bool(re.search(r"\._(?!schedulers|milestones|last_lr)", path))


def _copied(state: object) -> object:
    """A state_dict may hold the object's own list, which load_state_dict() may clear before it reads it."""
    if type(state) is dict:
        return {key: _copied(part) for key, part in state.items()}
    return copy.copy(state) if type(state) in (list, set, collections.deque) else state


def _label(value: object) -> str:
    return f"a {type(value).__name__}"


def _is_made_up(tracked: TrackedObject, first: object, now: object) -> bool:
    """A name that a library has given its object, and that differs only in a random id. That is no edit."""
    is_a_librarys = tracked.kind is kinds.Kind.INSTANCE and not is_user_class(cls := type(tracked.get()))
    return (
        is_a_librarys and not cls.__name__.endswith("space") and _UUID.sub("", repr(first)) == _UUID.sub("", repr(now))
    )


def _saved_setting(graph: Graph, saved: Saved) -> object:
    if type(saved) is not list:
        return setting(saved)
    node = graph.nodes[saved[0]]
    return setting(node.get("items", ())) if node.get("cls") in ("builtins:list", "builtins:tuple") else NOT_A_SETTING


def _described(tensor: torch.Tensor) -> str:
    return f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"


def _shown(value: object) -> str:
    return _text.clip(repr(value), 60)
