"""Iterators. Most come back by being drawn from again; the others are put in place here."""

from __future__ import annotations

from .. import iterator_insides
from ..graph.encoder import Encoder
from ..graph.nodes import Node
from ..graph.restorer import MISSING, Restorer
from ..object_registry import TrackedObject
from ..objects import kinds, native
from ..objects.kinds import Kind
from .fields import restore_fields
from .instance import blank_object, save_instance


def save_iterator(encoder: Encoder, node: Node, iterator: object, tracked: TrackedObject | None) -> None:
    save_instance(encoder, node, iterator, tracked)
    described = encoder.positions.saved_position(iterator) if encoder.positions else None
    if described is not None:
        node["draws"] = described
    has_attributes = bool(node["fields"]) and not native.has_state(type(iterator))  # type: ignore[arg-type]
    if not (has_attributes or encoder.skips_insides) and (
        described is None or described["lossy"] or iterator_insides.is_simple(iterator)
    ):
        _save_insides(encoder, node, iterator)
    if node.get("at", 0) is None and not encoder.in_iterator and not described:
        if len(encoder.path) == 1:
            encoder.untracked_iterators.add(str(encoder.path[0]))
        else:
            encoder.problem(iterator, "may be advanced out of sight. Draw from it with next() in the loop")


def _save_insides(encoder: Encoder, node: Node, iterator: object) -> None:
    node["at"] = iterator_insides.position(iterator)
    if iterator_insides.is_pure(iterator):
        node["over"] = iterator_insides.items_digest(iterator)
        return
    encoder.in_iterator += 1
    try:
        if iterator_insides.is_generator(iterator):
            node["frame"] = {
                name: encoder.child(name, one) for name, one in iterator_insides.variables(iterator).items()
            }
        node["inner"] = [encoder.child("iterator", one) for one in iterator_insides.inner(iterator)]
    finally:
        encoder.in_iterator -= 1


def restore_iterator(restorer: Restorer, index: int, node: Node, live: object, path: str) -> object:
    if "draws" in node:
        restorer.iterators.setdefault(index, path)
    if kinds.kind_of(live) is not Kind.ITERATOR:
        live = blank_object(restorer, node) if node["fields"] and "draws" not in node and "at" not in node else MISSING
    if live is MISSING:
        is_lost = (
            restorer.has_caught_up and "draws" not in node and node.get("at") not in (0, iterator_insides.FINISHED)
        )
        return restorer.missing(node, MISSING, path) if is_lost else MISSING
    restorer.settle(index, live)
    if not restorer.is_early:
        restore_fields(restorer, index, node, live, path)
    if restorer.has_caught_up and "at" in node:
        _restore_insides(restorer, node, live, path)
    return live


def _restore_insides(restorer: Restorer, node: Node, live: object, path: str) -> None:
    """Bring an iterator to its place, where drawing from it again has not."""
    if iterator_insides.is_generator(live) and "frame" in node and iterator_insides.seek(live, node["at"]):
        present = iterator_insides.variables(live)
        found = {name: restorer.resolve(one, present.get(name, MISSING), path) for name, one in node["frame"].items()}
        if found := {name: one for name, one in found.items() if one is not MISSING}:
            restorer.writes.append(lambda: iterator_insides.assign(live, found))
    inner = iterator_insides.inner(live) if "inner" in node else []
    is_alike = len(inner) == len(node.get("inner", ()))
    for saved, one in zip(node.get("inner", ()), inner if is_alike else (), strict=False):
        restorer.resolve(saved, one, path)

    def seek() -> None:
        is_there = is_alike and (node["at"] is None or iterator_insides.seek(live, node["at"]))
        if not is_there or ("over" in node and node["over"] != iterator_insides.items_digest(live)):
            restorer.report.reasons.append(
                f"`{path}` is advanced out of sight, and could not be put back. Draw from it with next() in the "
                "loop, or keep its position in a number"
            )

    restorer.last_writes.append(seek)  # the list that it goes through has to be back first
