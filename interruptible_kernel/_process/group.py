"""The ranks of a run, talking through the key-value store of torchrun or the elastic agent.

Not through the process group: that is the user's to make and destroy, and only the training thread may use it.
"""

from __future__ import annotations

import collections
import os
import pickle
import secrets
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.distributed

from .. import _text
from .._errors import CheckpointError, TrainingError
from .._run.frames import Loop
from .._run.team import Team, Value
from .meetings import Meetings

if TYPE_CHECKING:
    from .._run.session import Session


class PeerFailed(TrainingError):
    """Another rank has failed, and has said why."""


class Group(Team):
    def __init__(self) -> None:
        """Waits for every rank."""
        store, self.rank, self.size = next(torch.distributed.rendezvous("env://"))
        self._root = store  # the first rank may be its server
        self.store: Any = torch.distributed.PrefixStore(f"interruptible_kernel/{self._agree_on_a_name(store)}", store)
        self.interval = max(0.01, self.size / 2000)  # seconds between looks at the store
        self._counts: collections.Counter[str] = collections.Counter()
        self._meetings: Meetings | None = None
        self._is_over = False

    def begin(self, session: Session) -> None:
        self._meetings = Meetings(self, session)

    def end(self, *, has_failed: bool) -> None:
        meetings, self._meetings = self._meetings, None
        try:
            if has_failed:
                self.store.set("failed", str(self.rank))
            else:
                self._take_leave()
        except (RuntimeError, PeerFailed):  # the store has gone with its node
            pass
        self._is_over = True
        if meetings:
            meetings.close()

    def meet(self, loop: Loop) -> bool:
        assert self._meetings
        return self._meetings.meet(loop)

    def gather(self, value: Value, channel: str = "training") -> list[Value]:
        self._counts[channel] += 1
        count = self._counts[channel]
        keys = [f"{channel}/{count}/{rank}" for rank in range(self.size)]
        self.store.set(keys[self.rank], pickle.dumps(value))
        self.wait_until(lambda: self.store.check(keys))
        values = [pickle.loads(data) for data in self.store.multi_get(keys)]
        self.store.delete_key(f"{channel}/{count - 1}/{self.rank}")  # every rank has read it, to have got here
        return values

    def together(self, action: Callable[[], Value]) -> list[Value]:
        result: Any = None
        problem = ""
        try:
            result = action()
        except Exception as error:
            problem = f"on rank {self.rank}, {_text.cause(error)}"
        results = self.gather((result, problem), "writing")
        if problem := next((problem for _, problem in results if problem), ""):
            raise CheckpointError(problem)
        return [result for result, _ in results]

    def wait_until(self, condition: Callable[[], object], timeout: float = float("inf")) -> bool:
        """By polling, so that a failure elsewhere, or a forced stop, ends the wait."""
        began = time.monotonic()
        while not condition():
            waited = time.monotonic() - began
            if waited > timeout:
                return False
            if waited > self.interval and (self._is_over or self.store.check(["failed"])):
                raise PeerFailed(
                    "The run has ended." if self._is_over else f"Rank {int(self.store.get('failed'))} failed."
                )
            time.sleep(min(self.interval, max(0.0002, waited / 4)))
        return True

    def _take_leave(self) -> None:
        """The store lives on the first rank's node, which must be the last to go."""
        self.store.add("left", 1)
        if os.environ.get("GROUP_RANK", "0") == "0":
            self.wait_until(lambda: self.store.add("left", 0) >= self.size, timeout=20)

    def _agree_on_a_name(self, store: Any) -> str:
        """The store may hold the keys of earlier runs, and of ranks that have since been restarted."""
        own, prefix = secrets.token_hex(8), "interruptible_kernel"
        store.set(f"{prefix}/hello/{self.rank}", own)
        while self.is_leader and store.add(f"{prefix}/{own}/here", 0) < self.size - 1:
            for key in (f"{prefix}/hello/{rank}" for rank in range(1, self.size)):
                if store.check([key]):
                    store.set(f"{prefix}/welcome/{store.get(key).decode()}", own)
            time.sleep(0.02)
        if self.is_leader:
            return own
        while not store.check([f"{prefix}/welcome/{own}"]):
            time.sleep(0.02)
        name = str(store.get(f"{prefix}/welcome/{own}").decode())
        store.add(f"{prefix}/{name}/here", 1)
        return name
