"""Captures a run at a safe point: its variables, and with `position` the way that leads there.

Saving only the model and the optimizer would lose counters, histories and whatever a function keeps. So every variable
that the cell or its functions can read is saved, except large ones that each pass assigns before it reads them. State
that no variable reaches, such as that inside a library's module, is not seen.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping

import msgspec

from .._source.edits import outline
from .._state import fingerprint
from .._state.graph import state_dicts
from .._state.graph.nodes import Saved
from .._state.objects import closures, kinds, sharded, user_code
from .._state.objects.kinds import Kind
from .._state.rebuilding import is_irreplaceable
from .._state.samples import SMALL
from .._tracing.baseline import Baseline
from .._tracing.frames import Frame
from .._tracing.libraries import hidden_weights
from .._tracing.live_variables import scratch_variables
from .._tracing.trace import Trace
from . import device_record, inventory, logs
from .position import Earlier, PositionRecorder
from .schema import FrameRecord, Record, RunRecord
from .snapshot import Shard, Snapshot

_NAMED_FROM = 2**20  # bytes; a smaller variable is never said to inflate a checkpoint


class Capture:
    """Makes one snapshot, in the training thread."""

    def __init__(
        self,
        trace: Trace,
        baseline: Baseline,
        run: RunRecord,
        *,
        earlier: Earlier | None = None,
        defers: bool = False,
    ) -> None:
        """With `defers`, large inputs are not read now: the saver has to check the snapshot's `unproven`."""
        self._trace, self._registry, self._baseline, self._run = trace, trace.registry, baseline, run
        self._position = PositionRecorder(trace, earlier or Earlier())
        self._encoder = self._position.encoder
        self._encoder.defers, self._encoder.packer.blocks = defers, trace.registry.number_blocks
        trace.registry.number_blocks.begin()
        self._unmatched = set(trace.registry.excluded) - baseline.names
        self._saved: dict[str, object] = {}
        self._roots: dict[str, object] = {}  # of all frames, also where two have the same name

    def of_position(self, *, repeat_pass: bool = False) -> Snapshot:
        frames = self._frames_variables(self._trace.frame.stack())
        self._position.add_to(frames, repeat_pass=repeat_pass)
        return self._snapshot(self._record(frames))

    def of_variables(self) -> Snapshot:
        """Of all open frames, with no way back to them."""
        return self._snapshot(self._record(self._frames_variables(self._trace.frame.stack())))

    def of_end(self) -> Snapshot:
        return self._snapshot(self._record(self._frames_variables(self._trace.frame.stack()[:1])), is_end=True)

    def _record(self, frames: list[FrameRecord]) -> Record:
        trace, encoder = self._trace, self._encoder
        encoder.problems += device_record.problems(encoder.devices, encoder.recurrent)
        return Record(
            **msgspec.structs.asdict(self._run),
            frames=frames,
            random=self._position.random_state(),
            workers=self._position.workers(),
            initial=self._baseline.initial,
            step=trace.journal.steps,
            work=trace.journal.work,
            serial=next(trace.journal.serials),
            nodes=encoder.nodes,
            temporary=encoder.variable("a temporary folder", trace.temporary.contents(encoder.problems)),
            logs=encoder.variable("a log", logs.capture(logs.of_the_run(trace.frame.stack(), self._baseline))),
            kept_results=self._position.kept_results,
            problems=list(dict.fromkeys(encoder.problems)),
            obstacles=list(dict.fromkeys(trace.unrepeatable + self._position.obstacles)),
            devices=device_record.capture(encoder.devices),
            python=closures.PYTHON,
            wants_to_finish=trace.finish.is_waiting,
            finished_early_at=trace.finish.step,
            left_out_a_fit=trace.finish.has_left_out_a_fit,
        )

    def _snapshot(self, record: Record, *, is_end: bool = False) -> Snapshot:
        encoder, gaps = self._encoder, list[str]()
        self._registry.number_blocks.end()
        record.lacks_the_model = hidden_weights.why_missing(self._trace, encoder, self._roots, is_end=is_end)
        objects = state_dicts.state_dicts(self._saved, encoder.weights, encoder.skipped, gaps)
        limit = max(_NAMED_FROM, encoder.weight_bytes // 4)
        is_mostly_frozen = encoder.frozen_bytes > max(50 * _NAMED_FROM, 0.8 * encoder.weight_bytes)
        large = {name: size for name, size in encoder.sizes.most_common(3) if size > limit}
        # Until the end, what is unchanged may be a result that has yet to be filled in.
        needless = {
            n for n in large if is_end and inventory.is_as_the_set_up_left_it(n, self._registry, self._baseline)
        }
        loops_own = {name for frame in self._trace.frame.stack() for name in frame.scope.loop_binds}
        return Snapshot(
            step=record.step,
            record=record,
            tensors=encoder.tensors,
            blob=encoder.blob,
            objects=objects,
            weights=encoder.weights,
            main_objects=inventory.main_objects(self._saved, objects, loops_own),
            variables=inventory.other_variables(record, objects),
            large=large,
            needless=needless,
            unmatched=self._unmatched,
            originals=encoder.originals,
            frozen=encoder.frozen_bytes if is_mostly_frozen else 0,
            shards=self._name_shards(objects),
            unproven=encoder.unproven,
            gaps=gaps,
        )

    def _frames_variables(self, frames: list[Frame]) -> list[FrameRecord]:
        encoder, namespace, excluded = self._encoder, self._registry.namespace, self._registry.excluded
        for tracked in self._registry.of_sharded_modules():
            tracked.get().reshard()  # after an evaluation it may still hold whole parameters
            if sharded.has_hidden_gradients(tracked.get()):
                encoder.problems.append(
                    f"`{tracked.origin.rpartition('#')[2]}` holds gradients that are not synced yet"
                )
        owned = [frame.variables() for frame in frames[1:]]
        for variables in (namespace, *owned):
            for name in excluded & variables.keys():
                self._unmatched.discard(name)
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
                encoder.globals |= user_code.global_names(frame.python.f_code)
        names = self._baseline.names | encoder.globals
        shared = {name: namespace[name] for name in sorted(names) if name in namespace}
        shared = {name: value for name, value in shared.items() if not self._baseline.is_stale(name, value)}
        records = [self._frame(frame, variables) for frame, variables in zip(frames, [shared, *owned], strict=True)]
        self._add_globals(records[0].variables, set(names))
        return records

    def _frame(self, frame: Frame, variables: Mapping[str, object]) -> FrameRecord:
        encoder, saved = self._encoder, {}
        scratch = scratch_variables(self._trace, frame, encoder.globals | self._baseline.globals)
        # Weights first, so that what merely refers to them is not blamed for their size.
        for name in sorted(
            variables.keys() - self._registry.excluded, key=lambda n: (not _is_stateful(variables[n]), n)
        ):
            value = variables[name]
            if name in scratch and self._is_costly(value):
                continue
            saved[name], self._roots[f"{frame.serial} {name}"] = encoder.variable(name, value), value
            if name not in self._saved or not _is_stateful(self._saved[name]):
                self._saved[name] = value
        in_loops = frozenset().union(*(site.reads for site in frame.scope.sites if site.in_loop))
        encoder.problems += [
            f"`{name}` is an iterator that is advanced out of sight. Draw from it with next() in the loop"
            for name in sorted(encoder.untracked_iterators & in_loops - scratch - frame.scope.drawn_openly)
        ]
        scope = frame.scope
        return FrameRecord(
            scope.name, scope.signature, outline(scope), frame.serial, frame.arguments, frame.work, saved
        )

    def _add_globals(self, saved: dict[str, Saved], done: set[str]) -> None:
        """The variables that reachable functions use, and other names for what has been saved."""
        encoder, namespace = self._encoder, self._registry.namespace
        while pending := (encoder.globals - done - self._registry.excluded) & namespace.keys():
            done |= pending
            for name in sorted(pending):
                saved[name] = encoder.variable(name, namespace[name])
                self._saved.setdefault(name, namespace[name])
        for name, value in list(namespace.items()):
            is_alias = name not in saved and not name.startswith("_") and _is_stateful(value) and encoder.has_met(value)
            if is_alias and name not in self._registry.excluded:
                self._saved.setdefault(name, value)

    def _is_costly(self, value: object) -> bool:
        """Large, or not to be made again. A small leftover is kept, in case a later cell looks at it."""
        size = 0
        for part, kind, _, _ in self._registry.reachable({"": value}):
            if _is_stateful(part):
                return False
            if is_irreplaceable(part, kind) and not self._registry.of(part):
                return True
            size += fingerprint.byte_count(part) if kind in (Kind.TENSOR, Kind.ARRAY) else 0
        return size > SMALL // 4

    def _name_shards(self, objects: dict[str, object]) -> dict[str, Shard]:
        """By their keys in a state_dict if they are in one, as torch.distributed.checkpoint would."""
        found, names = self._encoder.shards, state_dicts.name_shards(objects, self._encoder.shards.keys())
        repeats: collections.Counter[str] = collections.Counter()
        for identity, (_, _, path) in found.items():
            if identity not in names:
                repeats[path] += 1
                names[identity] = f"{path}#{repeats[path]}"
        self._registry.shard_names = names
        return {names[key]: (place, tuple(t.shape), sharded.box(t)[0]) for key, (place, t, _) in found.items()}


def _is_stateful(value: object) -> bool:
    return kinds.kind_of(value) in (Kind.MODULE, Kind.WRAPPER, Kind.PROTOCOL) or kinds.is_optimizer_or_scheduler(value)
