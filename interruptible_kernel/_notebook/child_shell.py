"""Gives a training process a shell whose prints, displays and widgets go to the run's cell."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell

from .._isolation.child_output import ChildOutput
from .._patches import override, replace_attribute
from .kernel import figures
from .kernel.output import display_message
from .plain_shell import PlainShell


class ChildShell:
    """The `ChildEnvironment` for IPython."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._has_kernel = hasattr(shell, "kernel")
        plotting = sys.modules.get("matplotlib")
        self._style = plotting and {
            key: dict.get(plotting.rcParams, key) for key in plotting.rcParams if key != "backend"
        }

    def provided(self) -> dict[str, Any]:
        return dict(_shell().user_ns_hidden)

    def set_up(self, output: ChildOutput, *, is_forked: bool) -> dict[str, Any]:
        shell = _shell() if is_forked else PlainShell.start()
        for name, stream in output.streams.items():
            if hasattr(old := getattr(sys, name), "pub_thread"):
                # Logging handlers and bars hold the kernel's stream.
                members = {
                    "write": property(functools.partial(_writer_of, stream)),
                    "flush": staticmethod(stream.flush),
                }
                override(old, members)
            replace_attribute(sys, name, stream)
        if self._has_kernel:
            replace_attribute(shell, "display_pub", _Publisher(output))
            _forward_widgets(shell, output)
        if self._style and not is_forked:
            import matplotlib.pyplot

            matplotlib.pyplot.get_backend()  # the inline one sets a style of its own as it starts
            dict.update(matplotlib.rcParams, self._style)
        return shell.user_ns  # type: ignore[no-any-return]

    def as_a_cell_ends(self) -> None:
        figures.show_and_rejoin()


class _Publisher(DisplayPublisher):
    """Sends displays to the kernel."""

    pub_socket = parent_header = topic = None  # Colab's `output.clear()` reads them, and sends by the session

    def __init__(self, output: ChildOutput) -> None:
        super().__init__()  # type: ignore[no-untyped-call, unused-ignore]
        self._output = output

    def publish(self, data: object, metadata: object = None, *more: object, **keywords: object) -> None:
        self._output.publish(*display_message(data, metadata, keywords))

    def set_parent(self, parent: object) -> None:
        """An `Output` widget calls it. Everything goes to the run's cell anyway."""

    def clear_output(self, wait: bool = False) -> None:
        self._output.publish("clear_output", {"wait": wait})


def _forward_widgets(shell: InteractiveShell, output: ChildOutput) -> None:
    """One way only: a bar moves, and a button does nothing."""

    def send(socket: object, kind: Any, content: Any = None, *more: object, **keywords: Any) -> None:
        if isinstance(kind, str) and kind.startswith(("comm_", "clear_output")):
            output.publish(kind, content, keywords.get("metadata"), keywords.get("buffers"))

    kernel = getattr(shell, "kernel", None) or _kernel_without_sockets()
    replace_attribute(kernel.session, "send", send)
    # Colab's `!ls` polls the kernel's input socket, which after a fork never returns.
    replace_attribute(kernel.session, "recv", lambda *arguments, **keywords: (None, None))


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

        replace_attribute(comm, "create_comm", BaseComm)
    return kernel


def _writer_of(stream: Any, _: object) -> object:
    return stream.write


def _shell() -> Any:
    return get_ipython()
