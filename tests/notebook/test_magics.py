"""Flags, verbs, bad input, and loading the extension."""

import subprocess
import sys

import pytest
from kernel import Kernel, loop

pytestmark = [pytest.mark.kernel, pytest.mark.core]
# A slow disk would put a checkpoint off to a later step.
AFTER_EACH_WRITE = "__import__('interruptible_kernel').get()._runner.saver.wait()"


@pytest.mark.parametrize(
    ("cell", "advice"),
    [
        ("%%train --backgrond\n{}", "Did you mean `--background`?"),
        ("%%train --res\n{}", "has no option `--res`"),
        ("%%train --every 5x\n{}", "`90s`"),
        ("%%train --every 0\n{}", "`90s`"),
        ("%%train --every 5\N{LATIN SMALL LETTER LONG S}\n{}", "`90s`"),
        ("%%train --every\n{}", "needs a value"),
        ("%%train --keep 0\n{}", "from 1 up"),
        ("%%train --resume=yes\n{}", "takes no value"),
        ("%%train ../x\n{}", "cannot name a run"),
        ("%%train two names\n{}", "takes one name"),
        ("%%train 'open\n{}", "quotation mark"),
        ("%%train --exclude a-b\n{}", "names of variables"),
        ("%%train --from nowhere.pt\n{}", "There is no nowhere.pt"),
        ("%%train --dir /dev/null/runs\n{}", "Choose another folder"),
        ("%%train\n{}\nfor x in:", "SyntaxError on line 7"),
        ("%%train\n{}\nbreak", "SyntaxError on line 7"),
        ("%%train\n# nothing\n\n", "no code under"),
        ("%%train", "empty"),
        ("# my run\n%%train\n{}", "very first line"),
        ("%train pasue", "Did you mean `pause`?"),
        ("%train --resume", "two percent signs"),
        ("%train pause --force", "has no option"),
        ("%train pause", "No run has started"),
        ("%train load", "There is no"),
    ],
)
def test_bad_input_gets_a_short_message_and_harms_nothing(kernel, cell, advice):
    text = kernel.fails(cell.format(loop(1)))
    assert advice in text
    assert len(text.splitlines()) <= 3
    assert kernel.ticks == 0
    assert not (kernel.folder / "train_runs").exists()


ODD = {
    "no such user": "~nobody-at-all/x",
    "a long name": "x" * 5000,
    "a long path": "x/" * 5000,
    "a long number": "9" * 5000,
    "a long time": "9" * 5000 + "s",
    "a null": "a/\0",
    "half a character": "a/\ud800",
    "a loop of links": "./loop",
    "a pipe": "./pipe",
}


def test_every_flag_and_verb_refuses_odd_values_in_a_few_words(kernel):
    flags = ["--from", "--dir", "--every", "--stall", "--keep", "--nproc", "--isolate --retries", ""]
    verbs = ["load", "list", "clean", "status", "resume", "doctor", "list --dir", "load --dir", "clean --dir"]
    kernel.must(f"""
from interruptible_kernel._errors import BadInput
os.symlink("loop", "loop"), os.mkfifo("pipe")
def is_refused(magic, *arguments):
    try:
        magic(*arguments)
    except Exception as error:
        return isinstance(error, BadInput) and len(str(error)) < 500
# Called directly, since IPython takes long to look for `$` in so long a line.
cell_magic, line_magic, odd = get_ipython().find_cell_magic("train"), get_ipython().find_line_magic("train"), {ODD!a}
missed = [(f, k) for f in {flags} for k in odd if not is_refused(cell_magic, f + " " + odd[k], "pass")]
missed += [(v, k) for v in {verbs} for k in odd if not is_refused(line_magic, v + " " + odd[k])]
""")
    assert kernel.value("missed") == []


def test_a_second_run_is_refused_beside_a_running_one_and_stops_a_paused_one(kernel):
    kernel.must("%%train first --background\n" + loop())
    kernel.until_ticks()
    assert "still running" in kernel.fails("%%train second\n" + loop(1))
    kernel.must("%train pause")
    assert "Stopped the paused run `first`" in kernel.must("%%train second\n" + loop(1))
    assert kernel.value("str(ik.get('first').state), str(ik.get().state)") == ("stopped", "finished")


def test_flags_and_folders_with_spaces_and_accents(kernel):
    kernel.must(
        "%%train essai-é --dir 'mes données/à moi' --every 4steps --keep 3  # a comment\n" + loop(3, AFTER_EACH_WRITE)
    )
    folder = kernel.folder / "mes données/à moi/notebook/essai-é/attempt-001"
    assert sorted(path.name for path in folder.glob("*.pt")) == ["step-000012.pt", "step-000016.pt", "step-000018.pt"]
    assert "step-000018.pt" in kernel.must("%train list")


def test_defaults_come_from_config(kernel):
    kernel.must("%config TrainMagics.dir = 'elsewhere'\n%config TrainMagics.every = 2\n%config TrainMagics.keep = 9")
    kernel.must("%%train\n" + loop(1, AFTER_EACH_WRITE))
    assert len(list((kernel.folder / "elsewhere").rglob("*.pt"))) == 3


def test_the_users_own_train_keeps_working(kernel):
    kernel.must("train: int = 3")
    kernel.must("def train(epochs):\n    " + loop("epochs").replace("\n", "\n    ") + "return 'mine'")
    assert "'mine'" in kernel.must("train(1)")
    assert "'mine'" in kernel.must("%%train\ntrain(1)")
    assert "finished" in kernel.must("%train")


def test_python_api(kernel):
    kernel.must("import interruptible_kernel as ik; ik.log(outside=1)")
    kernel.must("%%train job --background --every off\n" + loop(extra="ik.log(twice=2 * loss)"))
    kernel.until_ticks()
    kernel.must("run = ik.get('job'); saved = run.save()")
    assert kernel.value("saved.exists(), str(run.wait(0.01)), run.state == 'running'") == (True, "running", True)
    kernel.must("run.pause(); at = run.step")
    assert kernel.value("run.state == 'paused', ik.load(run.checkpoint)['step'] == at") == (True, True)
    kernel.must("run.resume(); run.stop(); run.resume()")
    kernel.until_ticks()
    kernel.must("run.stop(); import pandas as pd; table = pd.DataFrame(run.metrics)")
    assert kernel.value(
        "list(table.step) == list(range(1, run.step + 1)), bool((table.twice == 2 * table.loss).all())"
    ) == (True, True)
    assert kernel.value("sorted(table.columns), run.error") == (["loss", "lr", "step", "twice"], None)
    assert "only `job`" in kernel.fails("ik.get('other')")


def test_list_load_and_clean(kernel):
    for epochs in (2, 1):
        kernel.must("%%train job\n" + loop(epochs))
    trained = kernel.value("digest((model, opt))")
    kernel.must("model = mlp(); opt = torch.optim.Adam(model.parameters()); same = model")
    assert "Loaded step 6" in kernel.must("%train load")
    assert kernel.value("digest((same, opt))") == trained
    kernel.must("model = mlp(5); before = digest(model)")
    assert "model.0.weight" in kernel.fails("%train load job")
    assert kernel.value("before == digest(model)")
    assert kernel.must("%train list").count("finished  train_runs") == 2
    assert "attempt-001 (up to step 12" in kernel.must("%train clean")
    assert [path.parent.name for path in kernel.folder.rglob("*.pt")] == ["attempt-002"]


def test_a_full_disk_pauses_the_run_and_it_can_be_saved_elsewhere(kernel):
    kernel.must("%%train --background --every off\n" + loop())
    kernel.until_ticks()
    kernel.must("%train save")
    earlier = next(kernel.folder.rglob("*.pt"))
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({}, -1))"
    try:
        assert "File too large" in kernel.fails(limit.format(20_000) + "\n%train save")
        kernel.until_state("paused")
    finally:
        kernel.must(limit.format(-1))
    assert "%train save --dir PATH" in kernel.fails("%train wait")
    assert [path for path in earlier.parent.iterdir() if ".pt" in path.name] == [earlier]
    assert "Saved roomy/" in kernel.must("%train save --dir roomy")
    kernel.must("%train resume --background")
    kernel.until_ticks()


def test_loading_imports_no_torch_and_unloading_puts_everything_back(tmp_path):
    state = """
import signal, sys
def state():
    shell = get_ipython()
    return [
        signal.getsignal(signal.SIGTERM), shell.kernel.saved_sigint_handler, shell.kernel.shell_stream._recv_callback,
        type(sys.stdout), type(sys.stderr), type(shell.display_pub), shell.showtraceback, shell.kernel.do_shutdown,
        {name: list(callbacks) for name, callbacks in shell.events.callbacks.items()},
        [[name for name in table if "train" in name] for table in shell.magics_manager.magics.values()],
        list(shell.prefilter_manager.checkers),
    ]
before = state()
"""
    with Kernel(tmp_path, cells=[state]) as kernel:
        kernel.must("%load_ext interruptible_kernel\n%load_ext interruptible_kernel\n%reload_ext interruptible_kernel")
        assert kernel.value("'torch' in sys.modules, state() == before") == (False, False)
        kernel.must("import time")
        kernel.must("%%train --background\nwhile True: time.sleep(0.01)")
        kernel.until(lambda: kernel.value("ik.get().step"))
        assert "Saved" in kernel.must("%unload_ext interruptible_kernel")
        assert kernel.value("state() == before, str(ik.get().state)") == (True, "stopped")


def test_terminal_ipython(tmp_path):
    import pexpect

    arguments = [
        "-m",
        "IPython",
        "--simple-prompt",
        "--no-banner",
        "--HistoryManager.enabled=False",
        "--ext=interruptible_kernel",
    ]
    cell = "import time\nfor step in range(1500):\n    loss = 1 / (1 + step)\n    time.sleep(0.005)\n"
    with pexpect.spawn(sys.executable, arguments, timeout=90, encoding="utf-8") as terminal:
        terminal.expect(r"In \[")
        terminal.sendline(f"get_ipython().run_cell_magic('train', '', {cell!r})")
        terminal.expect(r"running · step \d+ · loss 0\.\d+")
        terminal.sendintr()
        terminal.expect(r"(?s)Paused at step.*In \[")
        terminal.sendline("%train resume")
        terminal.expect("Finished 1,500 steps")


def test_only_the_interface_is_public():
    code = "import interruptible_kernel as ik; print([name for name in dir(ik) if name[0] != '_'])"
    public = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert eval(public) == [
        "TrainingError",
        "attempts",
        "get",
        "load",
        "load_ipython_extension",
        "log",
        "unload_ipython_extension",
    ]


def test_it_trains_after_a_reset(kernel):
    kernel.must("%reset -f")
    assert "Finished 3 steps" in kernel.must("%%train\nfor step in range(3): pass")
