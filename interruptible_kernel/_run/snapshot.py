"""Captures a run at a safe point: its variables, its position, and the journal that leads there."""

from __future__ import annotations

import ast
import collections
import json
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import _text
from .._owner import is_user_class
from .._replay import logs
from .._source import liveness
from .._source.edits import outline
from .._source.functions import find_source
from .._state import closures, fingerprint, iterators, kinds, past, portable, sharded
from .._state.encode import Encoder, Node
from .._state.graph import as_tensor
from .._state.kinds import Kind
from .._state.marks import SMALL, Mark, Marks, is_irreplaceable, maker
from .._state.randomness import States
from .._tracing.written_files import ADVICE, open_for_writing
from . import loaders
from .baseline import Baseline
from .draws import Draws
from .fits import FitFrame
from .frames import UNBOUND, Entry, Frame, Loop, Role, Seen
from .tracer import Tracer

Record = dict[str, Any]
RANKS = "number of ranks"
_NAMED_FROM = 2**20  # bytes; a smaller variable is never said to inflate a checkpoint


@dataclass
class Snapshot:
    """Its tensors are the live ones until they are copied."""

    step: int
    record: Record
    tensors: list[torch.Tensor]
    blob: bytearray
    objects: dict[str, Any]
    weights: list[torch.Tensor]
    variables: list[str]
    large: dict[str, int]
    unmatched: set[str]  # names given to --exclude that no variable has
    originals: list[torch.Tensor]
    frozen: int  # bytes of frozen weights, if they dwarf the rest
    shards: dict[str, tuple[Any, ...]]  # by name: the place in `tensors` of this rank's part, the shape, the offset
    unproven: list[Mark]  # large inputs that it takes to be unchanged, which has to be proved before it is written
    gaps: list[str]  # in `objects`

    def copied_parts(self) -> dict[str, Any]:
        return {"objects": self.objects, "tensors": self.tensors, "weights": self.weights}

    def contents(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "objects": self.objects,
            "run": as_tensor(json.dumps(self.record, separators=(",", ":")).encode()),
            "bytes": as_tensor(self.blob),
            "tensors": self.tensors,
        } | ({"shards": self.shards} if self.shards else {})


def machine(ranks: int) -> dict[str, Any]:
    return {"torch version": str(torch.__version__), "number of threads": torch.get_num_threads(), RANKS: ranks}


class Capture:
    def __init__(self, tracer: Tracer, marks: Marks, baseline: Baseline, *, defers: bool = False) -> None:
        self._tracer, self._marks, self._baseline = tracer, marks, baseline
        self._encoder = Encoder(marks, self._describe_iterator)
        self._encoder.defers = defers
        self._obstacles: list[str] = []
        self.unmatched = set(marks.excluded) - baseline.names
        self._saved: dict[str, Any] = {}
        self.undrawn: Draws | None = None  # whose latest draw failed, and is to be made again

    def of_position(self, *, repeat_pass: bool = False) -> Snapshot:
        frames = self._tracer.frame.stack()
        records = self._frames_variables(frames)
        for frame, record in zip(frames, records, strict=True):
            variables = frame.visible()
            record["entries"] = [self._entry(entry, frame, variables) for entry in frame.entries]
            if isinstance(frame, FitFrame):
                self._encoder.problems += sorted(frame.doubts)
                record |= {"note": dict(frame.note), "opened": self._states(frame.opened)}
            record["loops"] = [self._loop(loop, repeat_pass and loop is frames[-1].loops[-1]) for loop in frame.loops]
        self._check_the_way_back(frames, records)
        return self._finish(records)

    def carried(self) -> dict[str, Any]:
        """The variables whose values a later pass may read."""
        cell, *functions = self._tracer.frame.stack()
        names, namespace = (self._baseline.names | self._baseline.globals) - self._marks.excluded, self._marks.namespace
        found = {name: namespace[name] for name in names - self._scratch(cell, or_unused=True) if name in namespace}
        for depth, frame in enumerate(functions):
            scratch = self._scratch(frame, or_unused=True)
            found |= {f"{depth} {name}": value for name, value in frame.variables().items() if name not in scratch}
        return found

    def _check_the_way_back(self, frames: list[Frame], records: list[Record]) -> None:
        """Each statement that has to run again must have all that it reads, and must empty no file."""
        kept = [
            (entry, saved)
            for frame, record in zip(frames, records, strict=True)
            for entry, saved in zip(frame.entries, record["entries"], strict=True)
            if entry.rerun
        ]
        makers = {"", "0", *(str(entry.serial) for entry, _ in kept), *(str(frame.serial) for frame in frames)}
        headers = {loop.header for frame in frames for loop in frame.loops}
        for entry, saved in kept:
            for name, seen in saved["seen"].items() if entry in headers else ():
                if seen["origin"] and maker(seen["origin"]) not in makers and "value" not in seen:
                    self._encoder.problems.append(
                        f"the loop on line {entry.site.line} began with a `{name}` that is gone. Keep it "
                        "under that name"
                    )
            for path in sorted({*entry.writes} & open_for_writing()) if entry.writes else ():
                self._obstacles.append(
                    f"line {entry.site.line} has {_text.path(Path(path))} open for writing through a library, and "
                    f"would empty it if it ran again. {ADVICE}"
                )

    def of_end(self) -> Snapshot:
        return self._finish(self._frames_variables(self._tracer.frame.stack()[:1]))

    def _frames_variables(self, frames: list[Frame]) -> list[Record]:
        encoder, namespace, excluded = self._encoder, self._marks.namespace, self._marks.excluded
        for mark in self._marks.of_sharded_modules():
            mark.get().reshard()  # after an evaluation it may still hold whole parameters
            if sharded.has_hidden_gradients(mark.get()):
                encoder.problems.append(f"`{mark.origin.rpartition('#')[2]}` holds gradients that are not synced yet")
        owned = [frame.variables() for frame in frames[1:]]
        for variables in (namespace, *owned):
            for name in excluded & variables.keys():
                self.unmatched.discard(name)
                if kinds.kind_of(variables[name]) is not Kind.SCALAR:
                    encoder.excluded.add(id(kinds.unwrapped(variables[name])))
                if self._baseline.has_changed(name, variables[name]):
                    encoder.problems.append(
                        f"`{name}` changes during the run, and is excluded. Drop it from `--exclude`"
                    )
        encoder.own_objects = {id(variables["self"]) for variables in owned if "self" in variables}
        for frame in frames[1:]:
            assert frame.python
            if frame.python.f_globals is namespace:
                encoder.globals |= kinds.global_names(frame.python.f_code)
        names = self._baseline.names | encoder.globals
        shared = {name: namespace[name] for name in sorted(names) if name in namespace}
        shared = {name: value for name, value in shared.items() if not self._baseline.is_stale(name, value)}
        records = [self._frame(frame, variables) for frame, variables in zip(frames, [shared, *owned], strict=True)]
        self._add_globals(records[0]["variables"], set(names))
        return records

    def _frame(self, frame: Frame, variables: dict[str, Any]) -> Record:
        encoder, saved = self._encoder, {}
        scratch = self._scratch(frame)
        # Weights first, so that what merely refers to them is not blamed for their size.
        for name in sorted(variables.keys() - self._marks.excluded, key=lambda n: (not _is_stateful(variables[n]), n)):
            value = variables[name]
            if name in scratch and self._is_a_burden(value):
                continue
            saved[name] = encoder.variable(name, value)
            if name not in self._saved or not _is_stateful(self._saved[name]):
                self._saved[name] = value
        in_loops = frozenset().union(*(site.reads for site in frame.scope.sites if site.in_loop))
        encoder.problems += [
            f"`{name}` is an iterator that is advanced out of sight. Draw from it with next() in the loop"
            for name in sorted(encoder.untracked_iterators & in_loops - scratch - frame.scope.drawn_openly)
        ]
        scope = frame.scope
        return {
            "name": scope.name,
            "signature": scope.signature,
            "outline": outline(scope),
            "serial": frame.serial,
            "arguments": frame.arguments,
            "work": frame.work,
            "variables": saved,
        }

    def _add_globals(self, saved: Record, done: set[str]) -> None:
        """The variables that reachable functions use, and other names for what has been saved."""
        encoder, namespace = self._encoder, self._marks.namespace
        while pending := (encoder.globals - done - self._marks.excluded) & namespace.keys():
            done |= pending
            for name in sorted(pending):
                saved[name] = encoder.variable(name, namespace[name])
                self._saved.setdefault(name, namespace[name])
        for name, value in list(namespace.items()):
            is_alias = name not in saved and not name.startswith("_") and _is_stateful(value) and encoder.has_met(value)
            if is_alias and name not in self._marks.excluded:
                self._saved.setdefault(name, value)

    def _scratch(self, frame: Frame, *, or_unused: bool = False) -> frozenset[str]:
        """`or_unused` adds those that only the code after the loop reads."""
        inside = {loop.site for loop in frame.loops if loop.is_inside}
        found: set[str] = set()
        for site in self._tracer.leaf_sites:
            if site not in inside and frame.scope.site_of.get(site.node) is site:
                read_later = frozenset() if or_unused else liveness.read_outside(frame.scope, site)
                found |= liveness.scratch_names(frame.scope, site) - read_later
        return frozenset(found - (self._encoder.globals | self._baseline.globals if frame.caller is None else set()))

    def _is_a_burden(self, value: object) -> bool:
        """Large, or not to be made again. A small leftover is kept, in case a later cell looks at it."""
        size = 0
        for part, kind, _ in self._marks.reachable({"": value}):
            if _is_stateful(part):
                return False
            if is_irreplaceable(part, kind) and not self._marks.of(part):
                return True
            size += fingerprint.byte_count(part) if kind in (Kind.TENSOR, Kind.ARRAY) else 0
        return size > SMALL // 4

    def _entry(self, entry: Entry, frame: Frame, variables: Any) -> Record:
        record: Record = {"serial": entry.serial, "site": entry.site.index, "passes": list(entry.passes)}
        record |= {"work": entry.work, "steps": entry.steps, "early": entry.is_early, "rerun": entry.rerun}
        if entry.rerun:
            is_header = any(loop.header is entry for loop in frame.loops)
            names = self._tracer.journal.names_behind(frame, entry.site.reads) if is_header else entry.seen
            record |= {"whole": entry.whole, "built": entry.built, "rebuilds": entry.rebuilds, "results": entry.results}
            record["random"] = self._states(entry.random or {})
            record["seen"] = {n: self._seen(n, seen, variables) for n, seen in entry.seen.items() if n in names}
            record["calls"] = [[c.name, c.worked, self._encoder.variable(c.name, c.value)] for c in entry.calls]
        return record

    def _seen(self, name: str, seen: Seen, variables: Any) -> Record:
        value = variables.get(name, UNBOUND)
        if seen.held is not UNBOUND or id(value) != seen.identity:
            value = seen.held
        record: Record = {"fresh": seen.is_fresh, "origin": seen.origin, "drawn": seen.drawn}
        earlier = seen.past
        if earlier and earlier[0] == "is":
            pass
        elif value is not UNBOUND and (seen.held is not UNBOUND or self._encoder.has_met(value)):
            record["value"], earlier = self._encoder.variable(name, value), past.changes(earlier, value)
        elif seen.is_fresh or (earlier and earlier[0] == "length"):
            earlier = None
        return record | {"past": self._encoder.variable(name, earlier)}

    def _loop(self, loop: Loop, repeat_pass: bool) -> Record:
        if loop.role is Role.INNER or loop.has_lost_items:
            self._tracer.unrepeatable.append(f"the loop on line {loop.site.line} cannot be entered part-way")
        passes, kept = loop.passes - repeat_pass, loop.restored + loop.kept
        if isinstance(loop.site.comprehension, ast.DictComp) and len(kept) % 2:
            kept.pop()  # a key whose value is still being worked out
        draws, text = loop.draws, _text.clip(loop.site.text)
        trail = draws and self._trail(draws, draws.count - repeat_pass)  # which finds out whether it is lossy
        is_in_place = draws and draws is not self.undrawn and not repeat_pass and not draws.has_looked_ahead
        is_saved = draws and draws.is_lossy and is_in_place and iterators.position(draws.get()) != iterators.FINISHED
        if draws and draws.is_lossy and not is_in_place:
            self._encoder.problems.append(
                f"`{text}` cannot be put back to before its latest item. Use `--from` with an earlier checkpoint"
            )
        return {
            "iterator": self._encoder.variable(text, draws.get()) if draws and is_saved else None,
            "site": loop.site.index,
            "role": loop.role.value,
            "passes": passes,
            "pass": loop.pass_id,
            "inside": loop.is_inside and not repeat_pass,
            "work": loop.work,
            "pass_work": loop.pass_work,
            "first_call": loop.first_call,
            "draws": trail,
            "kept": self._encoder.variable(f"the comprehension on line {loop.site.line}", kept),
        }

    def _describe_iterator(self, encoder: Encoder, iterator: Any) -> Node | None:
        draws = self._tracer.iterators.find(iterator)
        if draws is None:
            return None
        described = self._trail(draws, draws.count)
        described["lossy"] &= draws is not self.undrawn
        if draws.source is not None:
            described |= {"source": encoder.encode(draws.source), "opened": self._states(draws.opened)}
        return described

    def _trail(self, draws: Draws, count: int) -> Record:
        trail = draws.trail(count)
        records = [[index, self._states(states), trail.strides.get(index)] for index, states in trail.records.items()]
        return {
            "count": trail.count,
            "first": trail.first,
            "last": trail.last,
            "records": records,
            "lossy": trail.is_lossy,
        }

    def _states(self, states: States) -> Record:
        return {name: self._encoder.variable("random state", state) for name, state in states.items()}

    def _workers(self) -> Record:
        chance, found = self._tracer.chance, {}
        for origin, loader in chance.persistent_loaders().items():
            is_plain = loaders.is_deterministic(loader.dataset, loader.collate_fn)
            was_running = loader in chance.loaders.started_earlier
            if was_running and not is_plain:
                name = origin.rpartition("#")[2]
                self._encoder.problems.append(
                    f"the workers of `{name}` were started before the run, and may draw random numbers. Make the "
                    "loader again first"
                )
            passes = [
                [self._states({} if is_plain else old.random), old.drawn] for old in chance.loaders.history(loader)
            ]
            found[origin] = {"was_running": was_running, "passes": passes}
        for loader in list(chance.loaders.unordered):
            name = mark.origin.rpartition("#")[2] if (mark := self._marks.of(loader)) else "DataLoader"
            self._encoder.problems.append(
                f"`{name}` gives batches in the order in which they are ready, so some may be skipped or repeated. "
                "Drop `in_order=False`"
            )
        if self._encoder.queues and any(map(_runs_users_code, threading.enumerate())):
            self._encoder.problems.append(
                f"`{self._encoder.queues[0]}` may be filled by a thread, whose place cannot be saved. Load with a "
                "DataLoader"
            )
        return found

    def _finish(self, frames: list[Record]) -> Snapshot:
        encoder, journal = self._encoder, self._tracer.journal
        record: Record = {
            "frames": frames,
            "random": self._states(
                self._tracer.chance.capture() | (self.undrawn.before_failure if self.undrawn else {})
            ),
        }
        record |= {"workers": self._workers(), "initial": self._baseline.initial}
        record |= {"step": journal.steps, "work": journal.work, "serial": next(journal.serials), "nodes": encoder.nodes}
        record["temporary"] = encoder.variable("a temporary folder", self._tracer.temporary.contents(encoder.problems))
        record["logs"] = encoder.variable("a log", logs.capture(logs_of(self._tracer.frame.stack(), self._baseline)))
        record["problems"] = list(dict.fromkeys(encoder.problems))
        record["obstacles"] = list(dict.fromkeys(self._tracer.unrepeatable + self._obstacles))
        record["python"], gaps = closures.PYTHON, list[str]()
        objects = portable.state_dicts(self._saved, encoder.weights, encoder.skipped, gaps)
        others = [name for name, value in self._saved.items() if name not in objects and _is_bookkeeping(value)]
        limit = max(_NAMED_FROM, encoder.weight_bytes // 4)
        frozen = encoder.frozen_bytes if encoder.frozen_bytes > max(50 * _NAMED_FROM, 0.8 * encoder.weight_bytes) else 0
        large = {name: size for name, size in encoder.sizes.most_common(3) if size > limit}
        return Snapshot(
            journal.steps,
            record,
            encoder.tensors,
            encoder.blob,
            objects,
            encoder.weights,
            others,
            large,
            self.unmatched,
            encoder.originals,
            frozen,
            self._name_shards(objects),
            encoder.unproven,
            gaps,
        )

    def _name_shards(self, objects: Record) -> dict[str, tuple[Any, ...]]:
        """By their keys in a state_dict if they are in one, as torch.distributed.checkpoint would."""
        found, names = self._encoder.shards, portable.name_shards(objects, self._encoder.shards.keys())
        repeats: collections.Counter[str] = collections.Counter()
        for identity, (_, _, path) in found.items():
            if identity not in names:
                repeats[path] += 1
                names[identity] = f"{path}#{repeats[path]}"
        self._marks.shard_names = names
        return {names[key]: (place, tuple(t.shape), sharded.box(t)[0]) for key, (place, t, _) in found.items()}


def logs_of(frames: list[Frame], baseline: Baseline) -> set[str]:
    own = [frame for frame in frames if frame.python and not isinstance(frame, FitFrame)]
    code: list[tuple[ast.AST, Any]] = [
        (node, names) for one in own if (names := one.visible()) for node in one.scope.body
    ]
    functions = [f for mark in baseline.marks if mark.kind is Kind.CODE for f in kinds.functions_of(mark.get())]
    appending = [f for f in functions if {"open", "to_csv"} & {*f.__code__.co_names}]
    return logs.named_by(
        code + [(source.node, f.__globals__) for f in appending if (source := find_source(f.__code__))]
    )


def _runs_users_code(thread: threading.Thread) -> bool:
    target = getattr(thread, "_target", None)
    return is_user_class(type(thread)) or any(kinds.functions_of(getattr(target, "__func__", target)))


def _is_stateful(value: object) -> bool:
    return kinds.kind_of(value) in (Kind.MODULE, Kind.WRAPPER, Kind.PROTOCOL) or kinds.is_tunable(value)


def _is_bookkeeping(value: object) -> bool:
    return kinds.kind_of(value) not in (Kind.CODE, Kind.IGNORED, Kind.FILE)
