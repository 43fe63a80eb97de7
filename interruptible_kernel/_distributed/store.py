"""Messages between ranks, through the key-value store of torchrun or the elastic agent.

They do not go through the process group: that is the user's to make and destroy, and only the training thread may use
it. The store is polled, so that a failure elsewhere ends a wait. It is lost with the first rank's node.
"""

from __future__ import annotations

import collections
import os
import pickle
import secrets
import time
from collections.abc import Callable
from typing import Any

import torch

from .. import _log
from .._errors import TrainingError
from .ranks import Value


class PeerFailed(TrainingError):
    """Another rank has failed, and has said why."""


class RankStore:
    """This rank's connection to the store, under a prefix that no earlier run has used."""

    def __init__(self) -> None:
        """Waits for every rank."""
        store, self.rank, self.size = next(torch.distributed.rendezvous("env://"))
        self._root = store  # the first rank may be its server
        self.keys: Any = torch.distributed.PrefixStore(f"interruptible_kernel/{self._agree_on_a_name(store)}", store)
        self.interval = max(0.01, self.size / 2000)  # seconds between looks at the store
        self._counts: collections.Counter[str] = collections.Counter()
        self._is_over = False

    def close(self, *, has_failed: bool) -> None:
        with _log.ignoring((RuntimeError, PeerFailed), "leaving a store that has gone with its node"):
            if has_failed:
                self.keys.set("failed", str(self.rank))
            else:
                self._wait_for_the_others()
        self._is_over = True

    def gather(self, value: Value, channel: str) -> list[Value]:
        self._counts[channel] += 1
        count = self._counts[channel]
        keys = [f"{channel}/{count}/{rank}" for rank in range(self.size)]
        self.keys.set(keys[self.rank], pickle.dumps(value))
        self.wait_until(lambda: self.keys.check(keys))
        values = [pickle.loads(data) for data in self.keys.multi_get(keys)]
        self.keys.delete_key(f"{channel}/{count - 1}/{self.rank}")  # every rank has read it, to have got here
        return values

    def decide(self, key: str, value: bytes) -> bytes:
        """The value of the first rank to ask. torch 2.3's `compare_set` allocates without the GIL, and may crash."""
        if self.keys.add(f"{key}/asked", 1) == 1:
            self.keys.set(key, value)
        self.wait_until(lambda: self.keys.check([key]))
        return bytes(self.keys.get(key))

    def wait_until(self, condition: Callable[[], object], timeout: float = float("inf")) -> bool:
        began = time.monotonic()
        while not condition():
            waited = time.monotonic() - began
            if waited > timeout:
                return False
            if waited > self.interval and (self._is_over or self.keys.check(["failed"])):
                raise PeerFailed(
                    "The run has ended." if self._is_over else f"Rank {int(self.keys.get('failed'))} failed."
                )
            time.sleep(min(self.interval, max(0.0002, waited / 4)))
        return True

    def _wait_for_the_others(self) -> None:
        """The store lives on the first rank's node, which must be the last to go."""
        self.keys.add("left", 1)
        if os.environ.get("GROUP_RANK", "0") == "0":
            self.wait_until(lambda: self.keys.add("left", 0) >= self.size, timeout=20)

    def _agree_on_a_name(self, store: Any) -> str:
        """The store may hold the keys of earlier runs, and of ranks that have since been restarted."""
        own, prefix = secrets.token_hex(8), "interruptible_kernel"
        store.set(f"{prefix}/hello/{self.rank}", own)
        while self.rank == 0 and store.add(f"{prefix}/{own}/here", 0) < self.size - 1:
            for key in (f"{prefix}/hello/{rank}" for rank in range(1, self.size)):
                if store.check([key]):
                    store.set(f"{prefix}/welcome/{store.get(key).decode()}", own)
            time.sleep(0.02)
        if self.rank == 0:
            return own
        while not store.check([f"{prefix}/welcome/{own}"]):
            time.sleep(0.02)
        name = str(store.get(f"{prefix}/welcome/{own}").decode())
        store.add(f"{prefix}/{name}/here", 1)
        return name
