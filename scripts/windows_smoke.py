"""Drives real kernels on Windows, one at a time. `scripts/wine` runs it under wine.

On Windows itself, put the project and `tests` on PYTHONPATH, and name a folder on a second drive in OTHER_DRIVE.
"""

import contextlib
import importlib.metadata
import os
import platform
import re
import sys
import tempfile
import time
import traceback
import types
from pathlib import Path

import psutil

# The driver takes only this from `lab`, whose import of torch is slow under wine.
PRELUDE = (Path(__file__).parents[1] / "tests/prelude.py").read_text()
sys.modules["lab"] = types.SimpleNamespace(PRELUDE=PRELUDE)
os.environ.setdefault("TEST_PATIENCE", "400")

from kernel import SETUP, TICK, Kernel, loop, wait_until  # noqa: E402

LOAD = "%load_ext interruptible_kernel"
RESULT = "digest([model, opt])"
CHECKS = []


class QuietKernel(Kernel):
    def receive(self, timeout=0.0):
        time.sleep(0.03)  # each look is a call to wine's server
        super().receive(timeout)


class Session:
    """Holds the one kernel, and replaces it."""

    def __init__(self, root):
        self.root, self.kernel, self._seed = root, None, 0

    def fresh(self, name):
        """A kernel that has run the set-up in a folder of its own."""
        folder = self.root / f"{name} é"
        folder.mkdir()
        if self.kernel is None:
            self.start(folder)
        self.kernel.folder = folder
        self.kernel.run("%train stop --force")
        self.kernel.must(f"os.chdir({str(folder)!r})")
        self.set_up()
        return self.kernel

    def start(self, folder):
        """Return what the extension said as it was loaded."""
        self._seed += 1
        self.kernel = QuietKernel(folder, seed=self._seed, cells=(PRELUDE, TICK, SETUP))
        return self.kernel.must(LOAD)

    def set_up(self, extra=""):
        self.kernel.must(f"torch.manual_seed(7){SETUP}{extra}")

    def restart(self):
        """As Jupyter does: an interrupt, a request to shut down, and a kill if that takes long."""
        self.kernel.client.stop_channels()
        self.kernel.manager.shutdown_kernel(restart=False)
        return self.start(self.kernel.folder)

    def kill(self):
        """As VS Code does."""
        kernel, self.kernel = self.kernel, None
        if kernel is not None:
            kernel.client.stop_channels()
            with contextlib.suppress(psutil.Error):
                family = [process := psutil.Process(kernel.pid), *process.children(recursive=True)]
                for member in family:
                    with contextlib.suppress(psutil.Error):
                        member.kill()
            wait_until(lambda: not kernel.manager.is_alive(), "the kernel to end")
            kernel.manager.cleanup_resources()

    def undisturbed(self, cell):
        """The result of the plain cell. Leaves the set-up as it was before it."""
        self.set_up()
        self.kernel.must(cell)
        result = self.kernel.value(RESULT)
        self.set_up()
        return result


def check(function):
    CHECKS.append(function)
    return function


def says(text, *parts):
    assert all(part in text for part in parts), f"expected {parts} in:\n{text}"


def interrupted(kernel, cell, ticks=8):
    kernel.dawdle_until_resumed()
    request = kernel.start(cell)
    target = kernel.ticks + ticks
    kernel.until(lambda: kernel.ticks >= target or request.is_done, "some steps")
    kernel.interrupt()
    says(request.wait().text, "Paused", "Saved")
    return request.text


def is_exact(kernel, expected):
    assert kernel.value(f"ik.get().verdict, {RESULT}") == ("exact", expected), kernel.value("ik.get().reasons")


@check
def interrupt_and_resume(session, kernel):
    expected = session.undisturbed(loop(8))
    interrupted(kernel, f"%%train\n{loop(8)}")
    kernel.must("%train resume")
    assert kernel.value(RESULT) == expected


@check
def interrupt_a_background_run(session, kernel):
    kernel.must(f"%%train --background\n{loop()}")
    kernel.until_ticks()
    waiting = kernel.start("import interruptible_kernel as ik; print('waiting', flush=True); ik.get().wait()")
    waiting.until_said("waiting\n")
    kernel.until_ticks()
    kernel.interrupt()
    says(waiting.wait().text, "KeyboardInterrupt")
    kernel.until_ticks(50)
    kernel.interrupt()  # the kernel is idle, and nothing is sent that would wake it
    wait_until(lambda: '"paused"' in str(texts_of(kernel.folder, "state.json")), "the pause", kernel.receive, 40)


def texts_of(folder, name):
    with contextlib.suppress(OSError):
        return [path.read_text() for path in folder.rglob(name)]
    return []


@check
def restart_with_open_files(session, kernel):
    cell = """rows = open("rows.csv", "w", newline="")
with open("text.log", "w") as text, open("data.bin", "wb") as data, rows:
    writer = csv.writer(rows)
    for epoch in range(8):
        for x, y in loader:
            loss = learn(model, opt, x, y)
            print(epoch, loss, file=text)
            data.write(b"\\n\\x1a\\r\\n" + bytes([epoch]))
            writer.writerow([epoch, loss])
"""
    files = [kernel.folder / name for name in ("text.log", "data.bin", "rows.csv")]
    expected, contents = session.undisturbed(cell), [file.read_bytes() for file in files]
    kernel.dawdle_until_resumed()
    kernel.start(f"%%train\n{cell}")
    kernel.until_ticks(8)
    assert session.restart() == ""
    kernel, before = session.kernel, session.kernel.ticks
    kernel.must(f"%%train --resume\n{cell}")
    is_exact(kernel, expected)
    assert 0 < kernel.ticks - before <= 40
    assert [file.read_bytes() for file in files] == contents


@check
def files_of_other_libraries(session, kernel):
    cell = """with h5py.File("out.h5", "w") as out:
    out["start"] = 1
for epoch in range(4):
    for x, y in loader:
        loss = learn(model, opt, x, y)
    with h5py.File("out.h5", "a") as out:
        out[f"epoch {epoch}"] = loss
"""
    kernel.must("import h5py")
    interrupted(kernel, f"%%train\n{cell}")
    kernel.must("%train stop")
    session.set_up()
    kernel.must(f"%%train --resume\n{cell}")
    assert kernel.value("len(h5py.File('out.h5'))") == 5
    interrupted(kernel, f"%%train held\nout = h5py.File('held.h5', 'w')\n{loop(8, 'out.attrs[str(loss)] = 1')}")
    kernel.must("%train stop")
    kernel.must("out.close()")
    said = kernel.fails(
        f"%%train held --resume\nout = h5py.File('held.h5', 'w')\n{loop(8, 'out.attrs[str(loss)] = 1')}"
    )
    says(said, "Cannot resume", "held.h5")
    assert kernel.value("len(h5py.File('held.h5').attrs)") >= 8


@check
def loader_workers(session, kernel):
    workers = "loader = DataLoader(train_set, 16, shuffle=True, num_workers=1)"
    expected = session.undisturbed(loop(2))  # the same without workers
    session.set_up(workers)
    interrupted(kernel, f"%%train\n{loop(2)}", ticks=2)
    kernel.must("%train stop")
    session.set_up(workers)
    kernel.must(f"%%train --resume\n{loop(2)}")
    is_exact(kernel, expected)


@check
def isolate(session, kernel):
    expected = session.undisturbed(loop(8))
    interrupted(kernel, f"%%train --isolate\n{loop(8)}")
    kernel.must("%train stop")
    session.set_up()
    kernel.must(f"%%train --isolate --resume\n{loop(8)}")
    is_exact(kernel, expected)


@check
def a_crash_in_the_training_process(session, kernel):
    crash = "if epoch == 1: faulthandler._read_null()"
    kernel.must("import faulthandler")
    said = kernel.fails(f"%%train --isolate --every 2\n{loop(8, crash)}")
    says(said, "The training process died", "an access violation", crash, "a crash in native code")


@check
def another_drive(session, kernel):
    with tempfile.TemporaryDirectory(" runs", dir=os.environ["OTHER_DRIVE"], ignore_cleanup_errors=True) as other:
        assert Path(other).drive != kernel.folder.drive
        (kernel.folder / "demo.ipynb").write_text('{"cells": []}')
        kernel.must(f"""__session__ = os.path.abspath("demo.ipynb")
import logging; handler = logging.FileHandler({other + "/log.txt"!r}); logging.getLogger("mine").addHandler(handler)""")
        expected = session.undisturbed(loop(8))
        said = interrupted(kernel, f'%%train --dir "{other}"\n{loop(8)}')
        kernel.must("%train stop")
        session.set_up()
        kernel.must(re.search("`(%%train .*?)`", said)[1] + f"\n{loop(8)}")
        is_exact(kernel, expected)
        assert list(Path(other, "demo", "train").glob("*/step-*.pt"))
        kernel.must("del __session__; logging.getLogger('mine').removeHandler(handler); handler.close()")


@check
def files_that_are_held(session, kernel):
    kernel.must("model.register_buffer('large', torch.zeros(2**24 + 9))")  # elsewhere such a file would be mapped
    interrupted(kernel, f"%%train --keep 1\n{loop()}", ticks=2)
    [first] = kernel.folder.rglob("step-*.pt")
    kernel.must(f"import interruptible_kernel as ik; loaded = ik.load({str(first)!r})")
    with open(first.with_name("attempt.json")):  # as a virus scanner does
        saving = kernel.start("%train resume --background\n%train save")
        kernel.until(first.with_name(".attempt.json.partial").exists, "the write")
        time.sleep(0.5)
    assert saving.status == "ok", saving.text
    kernel.must("%train stop")
    assert not first.exists()


@check
def a_kill_is_explained_at_the_next_start(session, kernel):
    expected = session.undisturbed(loop(8))
    kernel.dawdle_until_resumed()
    kernel.start(f"%%train --every 2\n{loop(8)}")
    kernel.until_ticks(12)
    session.kill()
    says(session.start(kernel.folder), "The kernel died", "VS Code", "--resume")
    session.kernel.must(f"%%train --resume\n{loop(8)}")
    is_exact(session.kernel, expected)


@check
def doctor(session, kernel):
    says(kernel.must("%train doctor"), "spawn", "memory")
    kernel.must("""import faulthandler
class Rows(Dataset):
    bad = True
    def __len__(self):
        return 12
    def __getitem__(self, index):
        print("\\N{CHECK MARK}")
        if self.bad and index == 11:
            faulthandler._read_null()
        return X[index] / (index != 5 or not self.bad)
rows = Rows()""")
    said = kernel.must("%train doctor rows")
    says(said, "2 bad items", "item 5: holds NaN", "item 11: crashes the process with an access violation")
    said = kernel.must("rows.bad = False\n%train doctor DataLoader(rows, 4, num_workers=1)")
    says(said, "fine alone", "defined in the notebook", "num_workers=0")
    assert "fork" not in said, said


@check
def refusals(session, kernel):
    says(kernel.fails(f"%%train --nproc 2\n{loop(1)}"), "`--nproc` does not work on Windows")
    says(kernel.fails(f"%%train aux.v2\n{loop(1)}"), "cannot name a run")
    says(kernel.fails(f"%%train --dir a?b\n{loop(1)}"), "cannot be used as a path")
    kernel.must("%config TrainMagics.start_method = 'fork'")
    says(kernel.fails(f"%%train --isolate\n{loop(1)}"), "cannot fork")
    kernel.must("%config TrainMagics.start_method = ''")
    assert kernel.ticks == 0
    said = kernel.must(f"%%train\nimport signal\nsignal.signal(signal.SIGBREAK, lambda *_: None)\n{loop(1)}")
    says(said, "is not used")


def main(names):
    if unknown := {*names} - {one.__name__ for one in CHECKS}:
        sys.exit(f"No such check: {', '.join(unknown)}. There are: {', '.join(one.__name__ for one in CHECKS)}.")
    sys.stdout.reconfigure(encoding="utf-8")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "ipykernel"))
    print(f"{platform.system()} {platform.release()}, Python {platform.python_version()}, {versions}")
    chosen, failures = [one for one in CHECKS if not names or one.__name__ in names], 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        session = Session(Path(root))
        for one in chosen:
            started = time.monotonic()
            try:
                one(session, session.fresh(one.__name__))
            except Exception as error:
                failures += 1
                print(f"FAILED  {one.__name__}\n{traceback.format_exc()}")
                if not isinstance(error, AssertionError) or "gave up" in str(error):
                    session.kill()
            else:
                print(f"ok      {one.__name__} ({time.monotonic() - started:.0f} s)")
        session.kill()
    print(f"{len(chosen) - failures} passed, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
