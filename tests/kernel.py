"""A real Jupyter kernel, driven as a front end drives it."""

import collections
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import zmq
from jupyter_client.manager import KernelManager
from lab import PRELUDE

PATIENCE = float(os.environ.get("TEST_PATIENCE", "120"))  # seconds, before a wait counts as a hang

# Steps are counted in a file. While a file called `gate` exists, a step stays open half-way.
TICK = """
def tick():
    with open("ticks", "ab") as file:
        file.write(b".")
    time.sleep(0.25 if os.path.exists("slow") else 0.005)
    while os.path.exists("gate"):
        open("held", "w").close()
        time.sleep(0.005)
def until_recorded(text):
    # Until the crash record shows the line that holds this text.
    import pathlib
    while not any(text in path.read_text() for path in pathlib.Path().glob("*/*/*/.live/now.json")):
        time.sleep(0.02)
"""
SETUP = """
model = mlp()
loader = DataLoader(train_set, 16, shuffle=True)
opt = torch.optim.Adam(model.parameters())
"""


def loop(epochs=10**6, extra="pass"):
    return f"""for epoch in range({epochs}):
    for x, y in loader:
        loss = learn(model, opt, x, y)
        {extra}
"""


def wait_until(
    condition,
    what="the condition",
    meanwhile=lambda: time.sleep(0.01),
    timeout=PATIENCE,
):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        meanwhile()
    return result


@contextlib.contextmanager
def started(command, **options):
    """A process that ends with the test, with all that it has started. `Popen` alone would wait for it for ever."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            kill_family(process.pid)


@contextlib.contextmanager
def without_ports():
    """Options for a Jupyter command. Over TCP, about one kernel in 200 loses the race for a port and dies."""
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        yield ["--KernelManager.transport=ipc", f"--KernelManager.ip={folder}/kernel"]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_family(pid):
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                child.kill()
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


class Request:
    """A cell that has been sent, and all that has come back for it so far."""

    def __init__(self, kernel, identity):
        self.kernel, self.identity = kernel, identity

    @property
    def messages(self):
        return self.kernel.by_parent[self.identity]

    def of_kind(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    @property
    def text(self):
        parts = []
        for content in (message["content"] for message in self.messages):
            parts += [content.get("text", ""), *(line + "\n" for line in content.get("traceback", []))]
            parts += [content["data"].get("text/plain", "")] if "metadata" in content else []
        return re.sub(r"\x1b\[[\d;]*m", "", "".join(parts))

    @property
    def is_done(self):
        return self.identity in self.kernel.replies and {"execution_state": "idle"} in self.of_kind("status")

    @property
    def status(self):
        return self.wait().kernel.replies[self.identity]["status"]

    def wait(self):
        wait_until(lambda: self.is_done, "the cell to end", lambda: self.kernel.receive(timeout=0.5))
        return self

    def until_said(self, text):
        self.kernel.until(lambda: text in self.text, repr(text))
        return self


class Kernel:
    def __init__(self, folder, *, seed=0, cells=(PRELUDE, TICK, SETUP, "%load_ext interruptible_kernel"), **env):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        env = {**os.environ, "CASE_SEED": str(seed), "IPYTHONDIR": str(self.folder / ".ipython"), **env}
        env.pop("PYTEST_CURRENT_TEST", None)
        try:
            self._launch(env)
        except RuntimeError:  # Jupyter picks ports before the kernel binds them, and another process may be quicker
            self.__exit__()
            self._launch(env)
        self.by_parent, self.replies, self.widgets, self.log = collections.defaultdict(list), {}, {}, []
        for cell in cells:
            self.must(cell)

    def _launch(self, env):
        self.manager = KernelManager()
        self.manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager.start_kernel(cwd=str(self.folder), env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.pid = self.manager.provisioner.pid
        self.client = self.manager.client()
        self.client.start_channels(hb=False)  # the manager watches the process, and an old heartbeat can hang on exit
        self.client.wait_for_ready(120)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        kill_family(self.pid)
        self.manager.shutdown_kernel(now=True)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def interrupt(self):
        self.manager.interrupt_kernel()

    def dawdle_until_resumed(self):
        """So that a short run cannot finish before the test has disturbed it."""
        (self.folder / "slow").touch()

    def send(self, code, cell_id=None, **options):
        if "resume" in code:
            (self.folder / "slow").unlink(missing_ok=True)
        if cell_id is None:
            return Request(self, self.client.execute(code, **options))
        content = {"code": code, "silent": False, "store_history": True, "allow_stdin": True}
        message = self.client.session.msg("execute_request", content, metadata={"cellId": cell_id})
        self.client.shell_channel.send(message)
        return Request(self, message["header"]["msg_id"])

    def run(self, code, **options):
        request = self.send(code, **options).wait()
        # A cell sent just after an error is dropped with those that were queued.
        return self.run(code, **options) if request.status == "aborted" else request

    def start(self, code, **options):
        """Send a cell that is to run for a while."""
        self.must("pass")
        return self.send(code, **options)

    def must(self, code, **options):
        request = self.run(code, **options)
        assert request.status == "ok", request.text
        return request.text

    def fails(self, code):
        request = self.run(code)
        assert request.status == "error", request.text
        return request.text

    def value(self, expression):
        text = self.must(f"import interruptible_kernel as ik; print('<<', repr(({expression})), '>>')")
        return eval(text.split("<< ")[-1].split(" >>")[0], {"nan": float("nan")})

    @property
    def ticks(self):
        return (self.folder / "ticks").stat().st_size if (self.folder / "ticks").exists() else 0

    def until_ticks(self, more=3):
        target = self.ticks + more
        self.until(lambda: self.ticks >= target, "more steps")

    @contextlib.contextmanager
    def gate_closed(self):
        (self.folder / "held").unlink(missing_ok=True)
        (self.folder / "gate").touch()
        try:
            yield
        finally:
            (self.folder / "gate").unlink()

    @contextlib.contextmanager
    def step_held_open(self):
        with self.gate_closed():
            self.until((self.folder / "held").exists, "a step to reach the gate")
            yield

    def until(self, condition, what="the condition"):
        return wait_until(condition, what, self.receive)

    def until_state(self, state):
        self.until(lambda: self.value("str(ik.get().state)") == state, state)

    def receive(self, timeout=0.003):
        output, replies = self.client.iopub_channel, self.client.shell_channel
        zmq.select([output.socket, replies.socket], [], [], timeout)
        for _ in range(200):
            if not output.msg_ready():
                break
            self.log.append(message := output.get_msg())
            self.by_parent[message["parent_header"].get("msg_id")].append(message)
            if message["msg_type"] in ("comm_open", "comm_msg"):
                content = message["content"]
                self.widgets.setdefault(content["comm_id"], {}).update(content["data"].get("state", {}))
        if replies.msg_ready():
            reply = replies.get_msg()
            self.replies[reply["parent_header"]["msg_id"]] = reply["content"]

    def button(self, name):
        return [(key, state) for key, state in self.widgets.items() if state.get("description", "").startswith(name)][
            -1
        ]

    def offers(self, name):
        """Whether a panel shows that button."""
        found = any(one.get("description", "").startswith(name) for one in self.widgets.values())
        return found and not self.button(name)[1]["disabled"]

    def click(self, name):
        self.until(lambda: self.offers(name), f"the button {name}")
        content = {"comm_id": self.button(name)[0], "data": {"method": "custom", "content": {"event": "click"}}}
        self.client.shell_channel.send(self.client.session.msg("comm_msg", content))

    def panel(self):
        """The HTML of the latest panel."""
        values = [state["value"] for state in self.widgets.values() if state.get("_model_name") == "HTMLModel"]
        return "".join(value for value in values[-5:] if not value.startswith("<style"))

    def reset(self, folder):
        """Ready for the next test, in its own folder, without the cost of a new process."""
        (self.folder / "gate").unlink(missing_ok=True)
        self.run("%train stop --force")
        self.folder = Path(folder)
        self.must("%unload_ext interruptible_kernel")
        # It would collect garbage twice, which takes longer than most tests. Once, below, is enough.
        self.must("import unittest.mock\nwith unittest.mock.patch('gc.collect'):\n    %reset -f")
        self.must(
            "from interruptible_kernel._control import runs as _r; _r._runs.clear(); "
            "import linecache as _l; _l.clearcache(); getattr(_l, '_ipython_cache', {}).clear(); "
            "get_ipython().config.pop('TrainMagics', None); del get_ipython().history_manager.input_hist_raw[1:]"
        )
        for cell in (f"import os; os.chdir({str(folder)!r})", PRELUDE, TICK, SETUP, "%load_ext interruptible_kernel"):
            self.must(cell)
        self.must("import gc, resource; gc.collect(); most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]")
        self.must("resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 20_000), most))")
        self.older_children = {child.pid for child in psutil.Process(self.pid).children(recursive=True)}
        self.by_parent.clear(), self.widgets.clear(), self.log.clear()
