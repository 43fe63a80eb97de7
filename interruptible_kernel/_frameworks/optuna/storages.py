"""Storages outside the process: a database, a journal file or a server.

Their connections and caches are no state. A checkpoint has a copy of each study that the run has asked for trials,
with which `catch_up.py` compares the storage after a resume. On the way back, nothing is written to one.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import msgspec

from ..._patches import replace_attribute
from ..._state.objects.looking import is_a, own_attributes
from ..._state.objects.views import External
from ..._tracing.protocols import Restored
from ..._tracing.trace import Trace
from . import trials
from .catch_up import CatchUp
from .trials import Storage, StudyRecord

_CLASSES = ("_CachedStorage", "JournalStorage", "GrpcStorageProxy")  # a study wraps an RDBStorage in the first
_OF_A_STUDY = "create_new_trial get_all_trials get_best_trial get_study_system_attrs set_study_system_attr"
_OF_A_TRIAL = """get_trial set_trial_intermediate_value set_trial_param set_trial_state_values set_trial_system_attr
    set_trial_user_attr"""
_OTHERS = "_get_stale_trial_ids create_new_study delete_study set_study_user_attr"


@dataclass
class _Study:
    """What the run knows of a study that it has asked for trials."""

    name: str
    length: int  # as it would be if only the run added trials
    asked: set[int] = field(default_factory=set)
    is_shared: bool = False
    catch_up: CatchUp | None = None


@dataclass
class _Use:
    """The present run's use of one storage."""

    storage: weakref.ref[Storage]
    studies: dict[int, _Study] = field(default_factory=dict)  # by id
    loaded: bytes | None = None  # from a checkpoint, and not yet compared with the storage


class Studies(External):
    """A storage's part of a checkpoint."""

    def __init__(self, storage: Storage) -> None:
        self.use = _Use(weakref.ref(storage))

    def state_dict(self) -> dict[str, bytes]:
        if self.use.loaded is not None:
            return {"studies": self.use.loaded}
        records = {study.name: self._record(study_id, study) for study_id, study in self.use.studies.items()}
        return {"studies": json.dumps(records, default=msgspec.structs.asdict).encode()}

    def load_state_dict(self, state: dict[str, bytes]) -> None:
        """The storage is left alone for now, since the resume may yet be refused."""
        self.use.loaded = state["studies"]

    def _record(self, study_id: int, study: _Study) -> StudyRecord:
        storage: Storage = self.use.storage()
        stored = storage.get_all_trials(study_id, deepcopy=False)
        study.asked -= {one.number for one in stored if one.state.is_finished()}
        return StudyRecord(
            [direction.name for direction in storage.get_study_directions(study_id)],
            [trials.record_of(sys.modules["optuna"], one) for one in stored],
            storage.get_study_user_attrs(study_id),
            storage.get_study_system_attrs(study_id),
            sorted(study.asked),
            study.is_shared or len(stored) > study.length,
        )


_studies: weakref.WeakKeyDictionary[Storage, Studies] = weakref.WeakKeyDictionary()


def external_classes(optuna: ModuleType) -> list[type]:
    return [getattr(optuna.storages, name) for name in _CLASSES if hasattr(optuna.storages, name)]


def view(storage: Storage) -> dict[str, object]:
    return {"<studies>": _studies_of(storage)}


def _studies_of(storage: Storage) -> Studies:
    return _studies.get(storage) or _studies.setdefault(storage, Studies(storage))


class ExternalStorages:
    """Stands between one run's training thread and the storages."""

    def __init__(self, optuna: ModuleType, trace: Trace) -> None:
        self._optuna, self._trace, self._training = optuna, trace, threading.current_thread()
        self._classes = tuple(external_classes(optuna))
        self._is_direct = False  # the call is our own, or a storage's own
        self._lost_time: tuple[datetime.datetime, datetime.datetime] | None = None  # from the checkpoint to the resume

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._trace.on_restored.append(self._compare_with_the_checkpoint)
        with contextlib.ExitStack() as undo:
            _forget_the_run()  # `%train load` may have left something
            undo.callback(_forget_the_run)
            for cls in self._classes:
                for name in filter(functools.partial(hasattr, cls), f"{_OF_A_STUDY} {_OF_A_TRIAL} {_OTHERS}".split()):
                    undo.enter_context(replace_attribute(cls, name, self._patched(name, getattr(cls, name))))
            yield

    def ask(self, study: Any, original: Callable[[], Any]) -> object:
        """Ask for a trial, and note it as the run's own."""
        if not isinstance(storage := study._storage, self._classes):
            return original()
        known = _studies_of(storage).use.studies
        if study._study_id not in known:
            known[study._study_id] = self._meet(study)
        trial = original()
        known[study._study_id].asked.add(trial.number)
        return trial

    def _patched(self, name: str, original: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(original)
        def patched(storage: Storage, *arguments: object, **keywords: object) -> object:
            if self._is_direct or threading.current_thread() is not self._training:
                return original(storage, *arguments, **keywords)
            with self._directly():
                return self._choose(storage, name, [*arguments, *keywords.values()][0])(*arguments, **keywords)

        return patched

    @contextlib.contextmanager
    def _directly(self) -> Iterator[None]:
        self._is_direct = True
        try:
            yield
        finally:
            self._is_direct = False

    def _choose(self, storage: Storage, name: str, first: Any) -> Any:
        """What to call. `first` is the call's first argument: for most, the id of a study or of a trial."""
        if name == "create_new_study":
            return functools.partial(self._create_study, storage)
        if self._trace.replay and name.startswith(("create", "delete", "set")):
            return lambda *arguments, **keywords: None
        self._trace.has_written_outside |= name in ("create_new_trial", "set_trial_state_values")
        studies = _studies_of(storage).use.studies
        if name == "delete_study":
            studies.pop(first, None)
        if name == "create_new_trial" and first in studies:
            studies[first].length += 1
        for catch_up in [one.catch_up for one in studies.values() if one.catch_up and not one.catch_up.is_over]:
            is_its_own = catch_up.holds(first) if name in _OF_A_TRIAL.split() else first == catch_up.study_id
            if is_its_own and hasattr(catch_up, name):
                return getattr(catch_up, name)
        return getattr(storage, name)

    def _create_study(self, storage: Storage, directions: object, study_name: str | None = None) -> object:
        """On the way back it exists already, also without `load_if_exists`, and under the name that it was given."""
        trace, call = self._trace, "create_study()"
        if not trace.replay:
            study_id = storage.create_new_study(directions, study_name)
            trace.journal.keep_result(trace.frame, call, storage.get_study_name_from_id(study_id))
            return study_id
        given = trace.replay.kept_result(trace.frame, call)
        study_name = study_name or (given if isinstance(given, str) else None)
        if study_name in {study.study_name for study in storage.get_all_studies()}:
            return storage.get_study_id_from_name(study_name)
        return storage.create_new_study(directions, study_name)

    def _compare_with_the_checkpoint(self, restored: Restored) -> None:
        self._lost_time = datetime.datetime.fromtimestamp(restored.written_at), datetime.datetime.now()
        for storage, studies in list(_studies.items()):
            loaded, studies.use.loaded = studies.use.loaded, None
            records = msgspec.convert(json.loads(loaded or "{}"), dict[str, StudyRecord])
            for name, record in records.items():
                catch_up = CatchUp(self._optuna, storage, name, restored.report.reasons.append)
                with self._directly():
                    restored.report.notes += catch_up.begin(record, restored)
                    self._renumber(storage, name, catch_up, restored, is_the_only_one=len(records) == 1)
                catch_up.doubt, first = self._doubt, catch_up.first_number
                asked = {first + number for number in record.asked}
                known = _Study(name, first + len(record.trials), asked, record.is_shared, catch_up)
                studies.use.studies[catch_up.study_id] = known

    def _renumber(
        self, storage: Storage, name: str, catch_up: CatchUp, restored: Restored, *, is_the_only_one: bool
    ) -> None:
        """A storage that has been filled again gives out other ids than the run's objects hold."""
        registry, study_id = self._trace.registry, catch_up.study_id
        reached = [visit.value for visit in registry.reachable(restored.roots)]
        own = [one for one in reached if is_a(one, self._optuna.Study) and one._storage is storage]
        for study in [one for one in own if one.study_name == name or (is_the_only_one and len(own) == 1)]:
            if study.study_name != name:
                restored.report.notes.append(
                    f"The run goes on with its study `{name}`, and not with `{study.study_name}`."
                )
            study.study_name, study._study_id = name, study_id
            for visit in registry.reachable({"": study.sampler}):
                if (attributes := own_attributes(visit.value)).get("_study_id") is not None:
                    attributes["_study_id"] = study_id
            for trial in [one for one in reached if is_a(one, self._optuna.Trial) and one.study is study]:
                frozen = trial._cached_frozen_trial
                frozen.number += catch_up.first_number
                frozen._trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, frozen.number)
                trial._trial_id = frozen._trial_id

    def _meet(self, study: Any) -> _Study:
        """A study of which the checkpoint, if there was one, knows nothing."""
        stored = study._storage.get_all_trials(study._study_id, deepcopy=False)
        begun = [one.datetime_start for one in stored if one.datetime_start]
        if self._lost_time and any(self._lost_time[0] < time < self._lost_time[1] for time in begun):
            self._doubt(
                f"the study `{study.study_name}` has trials from after the checkpoint, perhaps from before a crash. "
                "They stay as they are, and the run's trials come in addition"
            )
        return _Study(study.study_name, len(stored))

    def _doubt(self, why: str) -> None:
        if why not in ((control := self._trace.control).reasons or ()):
            control.resumed([why])
            control.tell(f"The resume is approximate after all: {why}.", is_warning=True)


def _forget_the_run() -> None:
    for storage, studies in list(_studies.items()):
        studies.use = _Use(weakref.ref(storage))
