"""Gives a training process a shell whose prints, displays and widgets go to the run's cell."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.getipython import get_ipython

from .._patches import override
from .._process.outlet import Outlet
from . import figures
from .output import display_message
from .plain_shell import PlainShell

_for_good = contextlib.ExitStack()


class Elsewhere:
    def __init__(self, shell: Any) -> None:
        self._has_kernel = hasattr(shell, "kernel")
        plotting = sys.modules.get("matplotlib")
        self._style = plotting and {
            key: dict.get(plotting.rcParams, key) for key in plotting.rcParams if key != "backend"
        }

    def provided(self) -> dict[str, Any]:
        return dict(_shell().user_ns_hidden)

    def move_in(self, outlet: Outlet, *, is_forked: bool) -> dict[str, Any]:
        shell = _shell() if is_forked else PlainShell.start()
        for name, stream in outlet.streams.items():
            if hasattr(old := getattr(sys, name), "pub_thread"):
                # Logging handlers and bars hold the kernel's stream.
                members = {
                    "write": property(functools.partial(_writer_of, stream)),
                    "flush": staticmethod(stream.flush),
                }
                _for_good.enter_context(override(old, dict(members)))
            setattr(sys, name, stream)
        if self._has_kernel:
            shell.display_pub = _Publisher(outlet)
            _forward_widgets(shell, outlet)
        if self._style and not is_forked:
            import matplotlib.pyplot

            matplotlib.pyplot.get_backend()  # the inline one sets a style of its own as it starts
            dict.update(matplotlib.rcParams, self._style)
        return shell.user_ns  # type: ignore[no-any-return]

    def as_a_cell_ends(self) -> None:
        figures.show_and_rejoin()


class _Publisher(DisplayPublisher):
    def __init__(self, outlet: Outlet) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._outlet = outlet

    def publish(self, data: Any, metadata: Any = None, *more: Any, **keywords: Any) -> None:
        self._outlet.publish(*display_message(data, metadata, keywords))

    def clear_output(self, wait: bool = False) -> None:
        self._outlet.publish("clear_output", {"wait": wait})


def _forward_widgets(shell: Any, outlet: Outlet) -> None:
    """One way only: a bar moves, and a button does nothing."""

    def send(socket: object, kind: Any, content: Any = None, *more: Any, **keywords: Any) -> None:
        if isinstance(kind, str) and kind.startswith("comm_"):
            outlet.publish(kind, content, keywords.get("metadata"), keywords.get("buffers"))

    kernel = getattr(shell, "kernel", None) or _kernel_without_sockets()
    kernel.session.send = send


def _kernel_without_sockets() -> Any:
    """ipywidgets 7 sends nothing unless there is a kernel."""
    from ipykernel.comm import CommManager
    from ipykernel.kernelbase import Kernel
    from jupyter_client.session import Session

    kernel: Any = Kernel.instance(session=Session())
    kernel.comm_manager = CommManager(kernel=kernel)  # type: ignore[no-untyped-call, unused-ignore]
    with contextlib.suppress(ImportError):  # before ipykernel 6.19
        import comm
        from ipykernel.comm.comm import BaseComm

        comm.create_comm = BaseComm
    return kernel


def _writer_of(stream: Any, _: object) -> Any:
    return stream.write


def _shell() -> Any:
    return get_ipython()
