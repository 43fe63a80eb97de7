"""Pickles a notebook's objects for another process.

Beyond cloudpickle: an object that both sides have travels as a token; functions keep the notebook as their
globals; tensors keep their shared memory, gradients and hooks; and what cannot be pickled stays behind, by name.
"""

from __future__ import annotations

import collections
import io
import pickle
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from ... import _log
from ..._owner import is_our_file
from ..._state.objects import kinds, randomness, set_order, sharded
from ..._state.objects.kinds import SCALARS, Kind
from .memory import Memories
from .reducers import Reducers

_TRIED_WHOLE = (Kind.IGNORED, Kind.ITERATOR)  # half of one would be of no use
_NEVER_TRAVEL = ("tqdm", "ipywidgets", "fastprogress", "rich")
_MOST_RETRIES = 40


@dataclass(frozen=True)
class NotTransferred:
    """Stands where an object was that could not leave its process."""

    what: str


@dataclass
class Pickled:
    """Named values, pickled one after another so that a failure has a name."""

    names: list[str]
    data: bytes
    buffers: list[Any]
    left: dict[str, list[str]]  # for each name, the classes of what stayed behind


@dataclass
class Pickling:
    """How to pickle for one transfer. It tries again without each object that fails."""

    namespace: dict[str, object]
    tokens: Mapping[int, object] = field(default_factory=dict)  # by id, for what the other side has too
    watched: Collection[int] = ()  # ids; those of them that travel are noted in `met`
    follows_globals: Callable[[str], bool] = lambda name: False  # whether to add a variable that a function uses
    arrays: Collection[object] = ()  # those that tensors may have been made from
    compacts: bool = False  # a small view leaves the rest of its memory behind
    shard_names: Mapping[tuple[object, ...], str] | None = None  # given by a rank, whose distributed wrappers come off
    met: set[int] = field(default_factory=set)
    unpicklable: dict[int, object] = field(default_factory=dict)  # objects, and classes, that pickling has failed on

    def pack(self, parts: Mapping[str, object], last: Callable[[], Mapping[str, object]] = dict) -> Pickled:
        """The parts from `last` may depend on `met`."""
        for _ in range(_MOST_RETRIES):
            packer = _Packer(self)
            self.met.clear()
            try:
                packer.add(parts)
                while more := sorted(packer.reducers.globals & self.namespace.keys() - {*packer.pickled.names}):
                    packer.reducers.globals = set()
                    packer.add({name: self.namespace[name] for name in more if self.follows_globals(name)})
                packer.add(last())
            except Exception as error:
                failure, blamed = error, packer.latest
                if blamed is None or isinstance(error, MemoryError):
                    break
                # One without attributes fails for what it is, not for what it holds.
                blamed = blamed if hasattr(blamed, "__dict__") else type(blamed)
                self.unpicklable[id(blamed)] = blamed
            else:
                return packer.finish()
        raise pickle.PicklingError(f"`{packer.pickled.names[-1]}` cannot be pickled: {failure}")


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """One try at pickling."""

    def __init__(self, pickling: Pickling, *, is_trial: bool = False) -> None:
        self.pickled, self._file = Pickled([], b"", [], {}), io.BytesIO()
        super().__init__(self._file, 5, self.pickled.buffers.append)
        self.reducers = Reducers(
            pickling.namespace,
            Memories(pickling.arrays, compacts=pickling.compacts),
            unwraps=pickling.shard_names is not None,
        )
        self.latest: object = None
        self._pickling, self._is_trial = pickling, is_trial
        self._own = {id(value): name for name, value in _each_process_has(pickling.namespace).items()}
        self._passed: dict[int, object] = {}
        # Pickle loses a set's order, so that follows each value: the sets met in this one, and in earlier ones.
        self._sets: dict[int, Any] = {}
        self._arranged: dict[int, Any] = {}

    def add(self, parts: Mapping[str, Any]) -> None:
        for name, value in parts.items():
            self.pickled.names.append(name)
            self.dump(value)
            sets, self._sets = self._sets, {}
            self._arranged |= sets
            self.dump([(one, list(one), set_order.layout_of(one)) for one in sets.values()])

    def finish(self) -> Pickled:
        self.pickled.data = self._file.getvalue()
        self.pickled.left = {name: list(dict.fromkeys(left)) for name, left in self.pickled.left.items()}
        return self.pickled

    def persistent_id(self, value: object) -> object:
        if type(value) in SCALARS:
            return None
        key, pickling = id(value), self._pickling
        if key in self._own:
            return "own", self._own[key]
        if key in pickling.tokens:
            return "shared", pickling.tokens[key]
        if type(value) is _ShardName:
            return "sharded", value.name
        if self._is_trial:
            self._passed[key] = value
        elif key not in self._passed and self._stays(value):
            self.pickled.left.setdefault(self.pickled.names[-1], []).append(type(value).__name__)
            return "left", type(value).__name__
        elif key in pickling.watched:
            pickling.met.add(key)
        if type(value) in (set, frozenset) and key not in self._arranged:
            self._sets[key] = value
        return None

    def reducer_override(self, value: Any) -> object:
        self.latest = value
        if sharded.is_sharded(value) and self._pickling.shard_names:
            return self.reducers.tensor(value, _ShardName(self._pickling.shard_names[sharded.identity(value)]))
        reduced = self.reducers.reduce(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced

    def _stays(self, value: object) -> bool:
        pickling, kind = self._pickling, kinds.kind_of(value)
        if id(value) in pickling.unpicklable or (
            id(type(value)) in pickling.unpicklable and not hasattr(value, "__dict__")
        ):
            return True
        if kind is Kind.CODE:
            code = getattr(value, "__code__", None)
            return bool(code and "<locals>" in getattr(code, "co_qualname", "") and is_our_file(code.co_filename))
        if kind is Kind.FILE:
            return not isinstance(value, io.BytesIO | io.StringIO)
        if sharded.is_sharded(value):
            return sharded.identity(value) not in (pickling.shard_names or ())
        module = str(type(value).__module__)
        if module.startswith(_NEVER_TRAVEL) or self.reducers.belongs_to_the_rank(value):
            return True
        is_ours = module.startswith(str(__package__))
        return kind in _TRIED_WHOLE and not is_ours and not isinstance(value, weakref.ref) and not self._passes(value)

    def _passes(self, value: object) -> bool:
        trial = _Packer(self._pickling, is_trial=True)
        with _log.ignoring(Exception, "trying whether an object can be pickled"):
            trial.dump(value)
            self._passed |= trial._passed
            self._pickling.met.update(key for key in trial._passed if key in self._pickling.watched)
            return True
        return False


@dataclass
class _ShardName:
    """Stands for a sharded tensor, which the notebook reads from the checkpoint."""

    name: str


def unpack(
    pickled: Pickled,
    namespace: dict[str, object],
    shared: Callable[[Any], object],
    read_shards: Callable[[str], object] | None = None,
) -> Iterator[tuple[str, Any]]:
    own = _each_process_has(namespace)
    finders: dict[str, Any] = {"own": own.__getitem__, "shared": shared, "sharded": read_shards, "left": NotTransferred}

    class Unpacker(pickle.Unpickler):
        """Turns tokens back into this process's objects."""

        def persistent_load(self, token: Any) -> object:
            return finders[token[0]](token[1])

    unpacker = Unpacker(io.BytesIO(pickled.data), buffers=pickled.buffers)
    for name in pickled.names:
        try:
            value = unpacker.load()
            for one, items, layout in unpacker.load():
                set_order.arrange(one, items, layout)
            yield name, value
        except Exception as error:
            raise pickle.UnpicklingError(f"`{name}` cannot be unpickled: {type(error).__name__}: {error}") from error


def _each_process_has(namespace: dict[str, object]) -> dict[str, object]:
    generators = {name: one for name, one in randomness.global_generators().items() if ":" not in name}
    own = {"namespace": namespace, "stdout": sys.stdout, "stderr": sys.stderr} | generators
    return collections.defaultdict(lambda: NotTransferred("generator"), own)
