"""Follows the user's edits through the statements that run again, so that the checkpoint does not overwrite them.

A variable is tainted if it was edited, or if a statement that was edited or read a tainted variable made it anew.
"""

from __future__ import annotations

from .._state.object_registry import ObjectRegistry
from .._state.settings import Setting, same
from .._tracing.frames import Entry, Frame, value_at


class EditTracker:
    """Knows which variables an edit has reached during one resume, and notes changed settings in `Frame.edits`."""

    def __init__(self, registry: ObjectRegistry, edited_objects: set[int]) -> None:
        self._registry, self._edited_objects = registry, edited_objects
        self._tainted: set[tuple[Frame, str]] = set()

    def note_set_up(self, cell: Frame) -> None:
        self._tainted |= {(cell, name) for name in cell.edits}

    def note_call(self, frame: Frame, saved_arguments: dict[str, Setting]) -> None:
        """An edit has reached the call that opened this frame."""
        self._tainted |= {(frame, name) for name in frame.variables().keys() - frame.arguments.keys()}
        self._compare(frame, saved_arguments, frame.arguments)

    def note_statement(self, frame: Frame, entry: Entry, saved_results: dict[str, Setting] | None) -> None:
        """An edit has reached this statement, which has just run."""
        self._tainted |= {(frame, name) for name in entry.bound.keys() - entry.results.keys()}
        self._compare(frame, saved_results, entry.results)

    def reaches(self, frame: Frame, entry: Entry) -> bool:
        cell, variables = frame.stack()[0], frame.visible()
        if any((frame if frame.owns(name) else cell, name) in self._tainted for name in entry.seen):
            return True
        if not self._edited_objects:
            return False
        reachable = self._registry.reachable({name: variables[name] for name in entry.seen})
        return any(id(value) in self._edited_objects for value, _, _, _ in reachable)

    def _compare(self, frame: Frame, before: dict[str, Setting] | None, now: dict[str, Setting]) -> None:
        variables = frame.visible()
        for name, value in now.items():
            if before is None or name not in before:
                self._tainted.add((frame, name))
            elif not same(before[name], value):
                self._tainted.add((frame, name))
                frame.edits[name] = before[name], value_at(name, variables)
