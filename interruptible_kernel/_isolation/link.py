"""Messages between the kernel and a process that trains. Large buffers travel beside the pickle, uncopied."""

from __future__ import annotations

import pickle
import threading
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

from .messages import ToChild, ToKernel

_BLOCK = 2**22  # bytes


Sent = TypeVar("Sent")
Received = TypeVar("Received")


class Link(Generic[Sent, Received]):
    """One end of a pipe. Any thread may send; one thread receives."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._lock = threading.Lock()

    def send(self, message: Sent) -> bool:
        """False if the other end is gone."""
        buffers: list[pickle.PickleBuffer] = []
        data = pickle.dumps(message, 5, buffer_callback=buffers.append)
        views = [buffer.raw() for buffer in buffers]
        try:
            with self._lock:
                self.connection.send((data, [len(view) for view in views]))
                for view in views:
                    for start in range(0, len(view), _BLOCK):
                        self.connection.send_bytes(view[start : start + _BLOCK])
        except OSError:
            return False
        return True

    def receive(self) -> Received | None:
        """None if the other end is gone."""
        try:
            data, sizes = self.connection.recv()
            buffers = [bytearray(size) for size in sizes]
            for buffer in buffers:
                for start in range(0, len(buffer), _BLOCK):
                    self.connection.recv_bytes_into(buffer, start)
        except (EOFError, OSError):
            return None
        message: Received = pickle.loads(data, buffers=buffers)
        return message


KernelEnd = Link[ToChild, ToKernel]
ChildEnd = Link[ToKernel, ToChild]
