"""A resume is exact, or says why not; edits are kept and named; what does not fit is refused and changes nothing."""

import importlib
import os
import sys

import pytest
import torch
from kernel import SETUP, loop
from lab import Case, Lab, undisturbed

from interruptible_kernel._control import runs
from interruptible_kernel._control.options import Every
from interruptible_kernel._errors import TrainingError

pytestmark = pytest.mark.core


def stopped_then_resumed(folder, setup, cell, new_setup=None, new_cell=None, stop_at=8, **options):
    first = Lab(folder, setup)
    first.train(cell, stop_at=stop_at, **options)
    second = Lab(folder, new_setup or setup, seed=1)
    second.train(new_cell or cell, resume=True, **options)
    return first, second


IN_A_FUNCTION = "def fit(epochs={}):\n    " + loop("epochs").replace("\n", "\n    ") + "\n"
UNTIL = "step = 0\nwhile {}:\n    learn(model, opt, X, Y)\n    step += 1\n    {}\n"
LONGER = {
    "in the header": ("", loop("{}")),
    "in the cell": ("", "n = {}\ntotal = n + 0\n" + loop("total")),
    "in the set-up": ("n = {}\n", loop("n")),
    "in a config": ("config = dict(epochs={}, lr=0.1)\n", "n = config['epochs']\n" + loop("n")),
    "in an argument": (IN_A_FUNCTION.format(0), "fit({})"),
    "in a default": (IN_A_FUNCTION, "fit()"),
    "in a while": ("", UNTIL.format("step < 6 * {}", "pass")),
    "at a break": ("", UNTIL.format("True", "if step == 6 * {}: break")),
    "of a stream": ("", "for _ in itertools.islice(itertools.count(), 6 * {}):\n    learn(model, opt, X, Y)\n"),
}


@pytest.mark.parametrize("stop_at", [8, None], ids=["stopped", "finished"])
@pytest.mark.parametrize("where", LONGER)
def test_a_longer_loop_equals_a_run_that_was_long_from_the_start(where, stop_at, tmp_path):
    setup, cell = SETUP + LONGER[where][0], LONGER[where][1] + "\nmodel[0].weight.data.zero_()"
    expected, ticks = undisturbed(Case("", setup.format(4), cell.format(4), "model, opt"), tmp_path / "plain")
    first, second = stopped_then_resumed(
        tmp_path, setup.format(2), cell.format(2), setup.format(4), cell.format(4), stop_at
    )
    assert (second.digest("model, opt"), first.ticks + second.ticks) == (expected, ticks)
    assert ": exact." in second.said
    assert "is now" in second.said or "are now" in second.said


def test_a_changed_print_and_a_fix_in_the_body_resume_with_a_note(tmp_path, capsys):
    before = "print('start')\n" + loop(2, "print('a', epoch)")
    after = "print('start')\nimport operator\nscale = 2\n" + loop(2, "print('b', operator.mul(scale, epoch))")
    _, second = stopped_then_resumed(tmp_path, SETUP, before, new_cell=after)
    assert capsys.readouterr().out == "start\n" + "a 0\n" * 6 + "a 1\n" * 2 + "b 2\n" * 4
    assert "`scale = 2` is new" in second.said


def test_more_epochs_take_the_longer_one_cycle_schedule(tmp_path):
    setup = SETUP + "epochs = {}\nsched = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, epochs * 6)"
    first, second = stopped_then_resumed(tmp_path, setup.format(2), loop("epochs", "sched.step()"), setup.format(3))
    assert (first.ticks + second.ticks, second["sched.last_epoch"]) == (18, 18)
    assert "`sched.total_steps` was 12 and is now 18" in second.said


def test_a_new_learning_rate_is_overridden_and_named(tmp_path):
    _, second = stopped_then_resumed(tmp_path, SETUP, loop(2), SETUP.replace("parameters()", "parameters(), 0.5"))
    assert second["opt.param_groups[0]['lr']"] == 0.001
    assert "resume with `--set lr=0.5`" in second.said


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ("X[50] += 1", "holds other data"),
        ("loader = DataLoader(train_set, 16, shuffle=True, num_workers=1)", "`loader.num_workers` was 0 and is now 1"),
        ("loader = DataLoader(train_set, 12, shuffle=True)", "batch_size` was 16 and is now 12"),
        ("loader = DataLoader(train_set, 16)", "gives other data"),
        ("model[3].p = 0.5", "`model.3.p` was 0.2 and is now 0.5"),
        ("model[2] = nn.GELU()", "was a ReLU and is now a GELU"),
        ("model.register_forward_hook(lambda *_: None)", "other hooks"),
        ("noise = 0.3", "`noise` was 0.1 and is now 0.3"),
        ("torch.set_num_threads(2)", "number of threads was 1 and is now 2"),
    ],
)
def test_what_differs_makes_a_resume_approximate(edit, reason, tmp_path):
    setup = SETUP + "noise = 0.1\n"
    _, second = stopped_then_resumed(tmp_path, setup, loop(2, "noise"), setup + edit)
    assert second.verdict == "approximate"
    assert any(reason in text for text in second.reasons)
    assert reason in second.said


def test_changed_files_behind_a_dataset_are_noticed(tmp_path):
    setup = """
class Files(Dataset):
    __len__ = lambda self: 96
    __getitem__ = lambda self, i: (X[i] * float(open("scale").read()), Y[i])
train_set = Files()
open("scale", "w").write(str(SEED + 1))
"""
    _, second = stopped_then_resumed(tmp_path, setup + SETUP, loop(2))
    assert "gives other data than it did" in second.said


@pytest.mark.parametrize(
    ("setup", "step", "options", "reason"),
    [
        ("import hashlib\nrunning = hashlib.md5()", "running.update(b'x')", {}, "`running` (HASH) cannot be saved"),
        ("import functools\ndrawn = functools.cache(lambda: torch.rand(1))", "drawn()", {}, "cache of random values"),
        ("counts = []", "counts.append(1)", {"exclude": frozenset({"counts"})}, "`counts` changes during the run"),
        ("rows = csv.reader('abc' * 9)", "[*map(next, [rows])]", {}, "advanced out of sight"),
    ],
)
def test_what_cannot_be_saved_is_said_at_the_first_checkpoint(setup, step, options, reason, tmp_path):
    first, second = stopped_then_resumed(tmp_path, SETUP + setup, loop(2, step), **options)
    assert "would be approximate" in first.said
    assert reason in first.said
    assert reason in second.said


@pytest.mark.parametrize(
    ("setup", "cell", "refusal"),
    [
        (SETUP.replace("mlp()", "mlp(5)"), loop(2), r"`model.0.weight` was \[12, 8\] float32 and is now \[5, 8\]"),
        (SETUP + "model.append(nn.Linear(3, 3))", loop(2), "`model.5` is not in the checkpoint"),
        (SETUP.replace("Adam(model.parameters()", "SGD(model.parameters(), 1"), loop(2), "Adam and is now a SGD"),
        (SETUP, "learn(model, opt, X, Y)", "is gone from the cell"),
        (SETUP, "for fold in 'ab':\n    " + loop(2).replace("\n", "\n    "), "loops round"),
        (SETUP, loop(1), "now ends before pass 2"),
    ],
)
def test_what_does_not_fit_is_refused_and_nothing_changes(setup, cell, refusal, tmp_path):
    Lab(tmp_path, SETUP).train(loop(2), stop_at=8)
    second = Lab(tmp_path, setup, seed=1)
    state = "model, opt, torch.get_rng_state(), sorted(globals())"
    before, files = second.digest(state), sorted(tmp_path.rglob("*.pt"))
    with pytest.raises(TrainingError, match=refusal) as error:
        second.train(cell, resume=True)
    assert "%train load" in str(error.value)
    assert (second.digest(state), second.ticks, sorted(tmp_path.rglob("*.pt"))) == (before, 0, files)


def test_a_generator_that_trains_is_never_run_again(tmp_path):
    setup = SETUP + "def steps():\n    for x, y in loader:\n        yield learn(model, opt, x, y)\n"
    first = Lab(tmp_path, setup)
    first.train("for loss in steps(): pass", stop_at=3)
    assert "but not resumed" in first.said
    with pytest.raises(TrainingError, match="generator that itself trains"):
        Lab(tmp_path, setup).train("for loss in steps(): pass", resume=True)


def test_a_stop_at_step_zero(tmp_path):
    expected, ticks = undisturbed(Case("", SETUP, loop(2), "model, opt"), tmp_path / "plain")
    first, second = stopped_then_resumed(tmp_path, SETUP, "tick()\n" + loop(2), stop_at=1)
    assert "(step 0)" in first.said or "step 0" in first.said
    assert (second.digest("model, opt"), second.ticks - 1) == (expected, ticks)


def test_the_users_own_module(tmp_path, monkeypatch):
    (tmp_path / "engine.py").write_text(
        "import torch\nSTATS = {'steps': 0}\n\n@torch.enable_grad()\ndef fit(step, loader):\n    for "
        "epoch in range(2):\n"
        "        for batch in loader:\n            step(*batch)\n            STATS['steps'] += 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    setup = SETUP + "import sys, functools\nsys.modules.pop('engine', None)\nimport engine"
    cell = "engine.fit(functools.partial(learn, model, opt), loader)"
    expected, _ = undisturbed(Case("", setup, cell, "model, engine.STATS"), tmp_path / "plain")
    first, second = stopped_then_resumed(tmp_path, setup, cell)
    assert (first.ticks, second.digest("model, engine.STATS")) == (8, expected)
    del sys.modules["engine"]


def test_a_module_edited_since_its_import_runs_as_it_was_imported(tmp_path, monkeypatch):
    source = "def fit(model):\n    for _ in range(3):\n        model.weight.sum().backward()\n    return {}\n"
    (tmp_path / "stale.py").write_text(source.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    lab = Lab(tmp_path, "import stale")
    (tmp_path / "stale.py").write_text(source.format(22))
    lab.train("answer = stale.fit(nn.Linear(1, 1))")
    assert lab["answer"] == 1
    assert "has changed since it was imported" in lab.said
    del sys.modules["stale"]


@pytest.mark.parametrize("wrapper", ["torch.compile(model, backend='eager')", "nn.DataParallel(model)"])
@pytest.mark.parametrize("is_wrapped_first", [True, False])
def test_compiled_and_wrapped_models_load_either_way(wrapper, is_wrapped_first, tmp_path):
    setups = [SETUP + f"model = {wrapper}", SETUP][:: 1 if is_wrapped_first else -1]
    expected, _ = undisturbed(Case("", SETUP, loop(2), "list(model.parameters())"), tmp_path / "plain")
    _, second = stopped_then_resumed(tmp_path, setups[0], loop(2), setups[1])
    assert second.digest("list(model.parameters())") == expected
    for path in tmp_path.rglob("*.pt"):
        assert "0.weight" in torch.load(path, weights_only=True)["objects"]["model"]


def test_data_is_not_copied_and_a_large_variable_is_named(tmp_path):
    setup = "X, Y = torch.randn(20_000, 64), torch.randint(3, (20_000,))\n" + SETUP + "kept = []"
    cell = "big = X[:, :8] * 2\nfor x, y in DataLoader(TensorDataset(big, Y), 4000):\n    learn(model, opt, x, y)\n"
    assert Lab(tmp_path / "a", setup).train(cell, stop_at=2).control.checkpoint.size < 100_000
    lab = Lab(tmp_path / "b", setup)
    lab.train(cell + "    kept.append(torch.zeros(500_000))", stop_at=2)
    assert "`kept` adds 4.0 MB" in lab.said


def test_catching_up_runs_no_model_loads_little_and_can_be_stopped(tmp_path):
    setup = """
class Counting(Dataset):
    __len__ = lambda self: 96
    def __getitem__(self, i):
        os.environ["LOADED"] += "."
        return X[i], Y[i]
os.environ["LOADED"], model, loader = "", mlp(), DataLoader(Counting(), 2, shuffle=True)
opt = torch.optim.Adam(model.parameters())
"""
    _, second = stopped_then_resumed(tmp_path, setup, loop(1), stop_at=47)
    assert (len(second["os.environ.pop('LOADED')"]), second.ticks) == (6, 1)

    setup = SETUP + "def stream():\n    while True:\n        tick()\n        yield X, Y\n"
    cell = "for x, y in stream():\n    learn(model, opt, x, y)"
    Lab(tmp_path / "b", setup).train(cell, stop_at=60)
    second = Lab(tmp_path / "b", setup)
    second.plan[9] = lambda: (
        session := runs.current.session,
        session.status.update(),
        bars.extend(session.control.status().bars),
    )
    bars, before = [], second.digest("model")
    assert second.train(cell, stop_at=10, resume=True).control.state == "stopped"
    assert ([str(bar) for bar in bars], second.ticks, second.digest("model")) == (["catching up 8/30"], 10, before)


def test_a_failure_mid_step_is_not_saved_and_the_fixed_cell_resumes(tmp_path):
    expected, _ = undisturbed(Case("", SETUP, loop(2), "model, opt"), tmp_path / "plain")
    lab = Lab(tmp_path, SETUP)
    lab.plan[9] = lambda: lab["opt"].step() or 1 / 0
    with pytest.raises(ZeroDivisionError):
        lab.train(loop(2), every=Every(8, None))
    assert "half a step" in lab.said
    assert lab.train(loop(2), resume=True).metrics()["step"] == list(range(1, 13))
    assert lab.digest("model, opt") == expected


@pytest.mark.parametrize("ending", ["pass", "if epoch == 1: break"])
def test_an_error_after_the_loop_costs_no_training(tmp_path, ending):
    setup = "model = mlp(); opt = torch.optim.Adam(model.parameters()); history = []; record = history.append"
    cell = f"""for epoch in range(3):
    for x, y in DataLoader(train_set, 32, shuffle=True):
        record(learn(model, opt, x, y))
    {ending}
after = torch.rand(1) + typo
"""
    result = "model, after, record.__self__"
    expected, _ = undisturbed(Case("", setup + "; typo = 0", cell, result), tmp_path / "plain")
    with pytest.raises(NameError):
        Lab(tmp_path, setup).train(cell)
    lab = Lab(tmp_path, setup + "; typo = 0", seed=1)
    lab.train(cell, resume=True)
    assert (lab.digest(result), lab.ticks, ": exact." in lab.said) == (expected, 0, True)


SWITCHES = {
    "dtype": ("torch.set_default_dtype(torch.float64)", "torch.set_default_dtype(torch.float32)"),
    "autocast": ("torch.set_autocast_cache_enabled(False)", "torch.set_autocast_cache_enabled(True)"),
    "backend": ("torch.backends.mkldnn.enabled = False", "torch.backends.mkldnn.enabled = True"),
    "environment": ("os.environ['NOISE'] = '0.5'", "os.environ.pop('NOISE', None)"),
}


@pytest.mark.core
@pytest.mark.parametrize(("change", "undo"), SWITCHES.values(), ids=SWITCHES)
def test_a_setting_of_the_process_from_an_earlier_epoch_comes_back(change, undo, tmp_path):
    setup = f"{undo}\nseen = []\ndef second_stage():\n    {change}"
    cell = """
for epoch in range(4):
    if epoch == 1:
        second_stage()
    for _ in range(2):
        tick()
        switches = torch.is_autocast_cache_enabled(), torch.backends.mkldnn.enabled
        seen.append((*switches, str(torch.get_default_dtype()), os.environ.get("NOISE")))
"""
    try:
        expected = Lab(tmp_path / "plain", setup, cell)["list(seen)"]
        for stop_at in (5, 2, None):
            lab = Lab(tmp_path, setup)
            lab.train(cell, stop_at=stop_at, resume=True)
        assert (lab["seen"], lab.verdict, len(set(expected))) == (expected, "exact", 2)
    finally:
        exec(undo, {"os": os, "torch": torch})
