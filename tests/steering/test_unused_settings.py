"""A setting that the user changed and a resume does not use is named, with the `--set` that applies it."""

import re

import pytest
from lab import Lab, assert_exact

from interruptible_kernel._control import runs
from interruptible_kernel._control.changes import parse_changes

pytestmark = pytest.mark.core

MODEL = "from torch.optim.lr_scheduler import *\nmodel = mlp()\n"
LOOP = "for it in range(8):\n    learn(model, opt, X, Y)\n"
SGD = "opt = torch.optim.SGD(model.parameters(), {})\n"
# The line that the user edits, the rest of the set-up, and the cell.
PLACES = {
    "a variable": ("LR = {}\n", SGD.format("LR"), LOOP),
    "a dict": ("cfg = dict(lr={}, p=0.1)\n", SGD.format("cfg['lr']"), LOOP),
    "a class": ("class CFG:\n    learning_rate = {}\n", SGD.format("CFG.learning_rate"), LOOP),
    "behind a function": ("LR = {}\n", f"def make():\n    {SGD.format('LR')}    return opt\nopt = make()\n", LOOP),
    "the optimizer's line": (SGD, "", LOOP),
    "a config that the loop reads": (
        "cfg = dict(lr={}, n=8)\n",
        SGD.format("cfg['lr']"),
        LOOP.replace("8", "cfg['n']"),
    ),
    "a variable that the cell reads": ("LR = {}\n", "", SGD.format("LR") + LOOP),
    "the cell": ("", "", SGD + LOOP),
    "a variable of the cell": ("", "", "lr = {}\n" + SGD.format("lr") + LOOP),
    "an argument": (
        "",
        "def fit(lr):\n    " + (SGD.format("lr") + LOOP).replace("\n", "\n    ") + "global last; last = opt",
        "fit({})",
    ),
    "an assignment in the cell": ("", SGD.format(1), "for g in opt.param_groups:\n    g['lr'] = {}\n" + LOOP),
}


def edited(folder, place, kernel, stop_at):
    line, rest, cell = PLACES[place]
    lab = Lab(folder, MODEL, line.format(0.1), rest)
    lab.train(cell.format(0.1), stop_at=stop_at)
    if kernel == "new":
        lab = Lab(folder, MODEL, line.format(0.02), rest, seed=1)
    else:
        lab.run(line.format(0.02) + rest * (kernel == "same, set-up run again"))
    return lab, cell.format(0.02)


def rate(lab):
    return lab["(last if 'last' in globals() else opt).param_groups[0]['lr']"]


KERNELS = pytest.mark.parametrize("kernel", ["new", "same", "same, set-up run again"])


@KERNELS
@pytest.mark.parametrize("place", PLACES)
def test_a_new_rate_is_named_until_the_advice_is_followed(place, kernel, tmp_path):
    lab, cell = edited(tmp_path, place, kernel, stop_at=2)
    for _ in range(1 + (place not in ("a config that the loop reads", "an assignment in the cell"))):
        lab.train(cell, resume=True, stop_at=1)
        assert re.findall(r"`--set (\S+)`", lab.said) == ["lr=0.02"], lab.said
    lab.train(cell, resume=True, stop_at=1, changes=parse_changes("lr=0.02"))
    assert "overrides" not in lab.said
    lab.train(cell, resume=True)
    assert ("overrides" in lab.said, rate(lab)) == (False, 0.02)


@KERNELS
@pytest.mark.parametrize("place", PLACES)
def test_a_finished_run_warns_that_it_is_the_earlier_result(place, kernel, tmp_path):
    lab, cell = edited(tmp_path, place, kernel, stop_at=None)
    lab.train(cell, resume=True)
    warning = lab.session.control.warnings[-1]
    assert re.search(r"were not used:.*0\.1.*0\.02.*drop `--resume`", warning, re.S), warning


@pytest.mark.parametrize("place", PLACES)
def test_with_no_edit_nothing_is_named_after_a_set(place, tmp_path):
    line, rest, cell = (text.format(0.1) for text in PLACES[place])
    lab = Lab(tmp_path, MODEL, line, rest)
    lab.plan[1] = lambda: runs.current.session.save(changes=parse_changes("lr=0.5"))
    for stop_at in (2, 2, 2, None, None):
        lab.train(cell, resume=True, stop_at=stop_at)
        assert ("overrides" in lab.said, lab.session.control.warnings) == (False, []), lab.said
        lab = Lab(tmp_path, MODEL, line, rest, seed=1) if lab.ticks == 4 else lab


SWEPT = "BATCH = {}\nDROP = {}\nRANDOM_SEED = {}\nunrelated = {}\n"
BUILT = """
torch.manual_seed(RANDOM_SEED)
model, losses, t0 = nn.Sequential(nn.Dropout(DROP), nn.Linear(8, 3)), [1.0], time.time()
loader = DataLoader(train_set, BATCH)
opt = torch.optim.Adam(model.parameters())
sched = torch.optim.lr_scheduler.StepLR(opt, 2)
"""
EPOCH = "for x, y in loader:\n    losses.append(learn(model, opt, x, y))\n    sched.step()\n"


def test_every_swept_setting_and_edit_is_named_and_nothing_else(tmp_path):
    lab = Lab(tmp_path, SWEPT.format(32, 0.1, 1, 1), BUILT)
    lab.train(EPOCH)
    lab.run("unrelated = 2")
    assert lab.train(EPOCH, resume=True).control.warnings == []
    assert Lab(tmp_path, SWEPT.format(32, 0.1, 1, 2), BUILT, seed=1).train(EPOCH, resume=True).control.warnings == []
    lab = Lab(tmp_path, SWEPT.format(32, 0.3, 2, 2), BUILT.replace("opt, 2", "opt, 3"))
    warning = lab.train(EPOCH + "print(1)", resume=True).control.warnings[-1]
    for text in (
        "`DROP` was 0.1 and is now 0.3",
        "`RANDOM_SEED` was 1 and is now 2",
        "step_size`",
        "`print(1)` is new",
    ):
        assert warning.count(text) == 1, warning
    assert "unrelated" not in warning


def test_text_from_the_set_up_is_compared_but_not_kept(tmp_path):
    setup = "KIND = {!r}\nHUB_TOKEN = {!r}\nmodel = (lambda *_: mlp())(KIND, HUB_TOKEN)\n" + SGD.format(0.1)
    path = Lab(tmp_path, setup.format("private-1", "private-2")).train(LOOP).control.checkpoint.path
    assert b"private-" not in path.read_bytes()
    assert Lab(tmp_path, setup.format("private-1", "other")).train(LOOP, resume=True).control.warnings == []
    (warning,) = Lab(tmp_path, setup.format("wide", "private-2")).train(LOOP, resume=True).control.warnings
    assert "`KIND` was something else and is now 'wide'" in warning


def test_an_edit_that_was_used_is_not_named_when_the_run_has_finished(tmp_path):
    for epochs in (4, 8, 8):
        lab = Lab(tmp_path, MODEL, f"STEPS = {epochs}", SGD.format(0.1))
        assert lab.train(LOOP.replace("8", "STEPS"), resume=True).control.warnings == []


def test_a_variable_whose_objects_were_not_made_again_is_named(tmp_path):
    lab = Lab(tmp_path, SWEPT.format(32, 0.1, 1, 1), BUILT)
    lab.train(EPOCH, stop_at=1)
    lab.run("BATCH = 8")
    lab.train(EPOCH, resume=True)
    assert "`BATCH` was 32 and is now 8, which is not used: `loader` came from the old value" in lab.said
    assert_exact(lab)


@pytest.mark.parametrize("is_in_the_cell", [False, True])
@pytest.mark.parametrize(
    "made",
    [SGD + "sched = LambdaLR(opt, lambda n: 0.8**n)\n", SGD.format(1) + "sched = OneCycleLR(opt, {}, 9)\n"],
    ids=["LambdaLR", "OneCycleLR"],
)
def test_under_a_scheduler_the_advice_gives_the_schedule_of_the_new_rate(made, is_in_the_cell, tmp_path):
    def run(folder, value, **options):
        lab = Lab(folder, MODEL, "rates = []", made.format(value) * (not is_in_the_cell))
        body = "    rates.append(opt.param_groups[0]['lr'])\n    sched.step()"
        lab.train(made.format(value) * is_in_the_cell + LOOP + body, resume=True, **options)
        return lab

    expected = run(tmp_path / "new", 0.02)["rates"]
    run(tmp_path, 0.1, stop_at=3)
    said = run(tmp_path, 0.02, stop_at=1).said
    assert said.count("from the checkpoint") == 1, said
    said = run(tmp_path, 0.02, stop_at=1, source=next(tmp_path.glob("train_runs/**/*3.pt"))).said
    advice = parse_changes(re.search(r"`--set (\S+)`", said)[1])
    run(tmp_path, 0.02, stop_at=1, source=next(tmp_path.glob("train_runs/**/*3.pt")), changes=advice)
    lab = run(tmp_path, 0.02)
    assert lab["rates"][3:] == pytest.approx(expected[3:], rel=1e-5)
    assert "overrides" not in lab.said


@pytest.mark.parametrize("is_in_the_cell", [False, True])
def test_other_settings_and_other_optimizers(is_in_the_cell, tmp_path):
    for values, stop_at in ((((0.9, 0.99), 0), 2), (((0.5, 0.99), 0.1), None)):
        made = "opt_d = torch.optim.Adam(model.parameters(), betas={}, weight_decay={})\n".format(*values)
        lab = Lab(tmp_path, MODEL, SGD.format(0.1), made * (not is_in_the_cell))
        lab.train(made * is_in_the_cell + LOOP + "    opt_d.step()", resume=True, stop_at=stop_at)
    assert lab["opt_d.param_groups[0]['betas']"] == (0.9, 0.99)
    assert re.findall(r"`--set (\S+)`", lab.said) == ["opt_d.betas=(0.5,0.99)", "opt_d.weight_decay=0.1"]


@pytest.mark.parametrize("is_in_the_cell", [False, True])
@pytest.mark.parametrize(
    ("made", "name"),
    [
        ("MultiStepLR(opt, [{}])", "sched.milestones"),
        ("SequentialLR(opt, [StepLR(opt, 1), StepLR(opt, 2)], [{}])", "sched._milestones"),
        ("ChainedScheduler([StepLR(opt, {})])", "sched._schedulers[0].step_size"),
        ("CyclicLR(opt, 0.01, {} / 10, 4)", "sched.max_lrs"),
    ],
)
def test_a_schedulers_setting_is_named_and_not_half_used(made, name, is_in_the_cell, tmp_path):
    def run(folder, value, stop_at=None):
        line = f"sched = {made.format(value)}\n"
        lab = Lab(folder, MODEL, SGD.format(0.1), line * (not is_in_the_cell))
        lab.train(line * is_in_the_cell + LOOP + "    sched.step()", resume=True, stop_at=stop_at)
        return lab

    expected = run(tmp_path / "whole", 4).digest("model")
    run(tmp_path, 4, stop_at=2)
    lab = run(tmp_path, 5)
    assert (f"`{name}` is " in lab.said, lab.digest("model")) == (True, expected), lab.said


def test_a_rate_assigned_after_a_stop_is_named(tmp_path):
    lab = Lab(tmp_path, MODEL, SGD.format(0.1), "sched = StepLR(opt, 1, 0.5)")
    lab.train(LOOP + "    sched.step()", stop_at=2)
    lab.run("opt.param_groups[0]['lr'] = 0.3")
    lab.train(LOOP + "    sched.step()", resume=True)
    assert re.findall(r"`--set (\S+)`", lab.said) == ["lr=0.3"]


@pytest.mark.parametrize(
    ("setup", "line", "is_overwritten"),
    [
        ("", "pass", False),
        ("sched = ExponentialLR(opt, 0.5)", "sched.step()", False),
        ("sched = LambdaLR(opt, lambda n: 0.5**n)", "sched.step()", True),
        ("", "opt.param_groups[0]['lr'] = 0.1 * 0.5 ** (it + 1)", True),
    ],
)
def test_a_rate_assigned_in_a_pause_lasts_or_the_user_is_told(setup, line, is_overwritten, tmp_path):
    spy = "rates = []\nopt.register_step_post_hook(lambda *_: rates.append(opt.param_groups[0]['lr']))"
    lab = Lab(tmp_path, MODEL, SGD.format(0.1), setup, spy)
    lab.plan[2] = lambda: runs.current.session.pause()
    session = lab.train(LOOP + f"    {line}")
    lab.run("opt.param_groups[0]['lr'] = 0.4")
    assert session.control.wait_for(session.save(), 60)
    advice = re.findall(r"`%train set (\S+)`", lab.said)
    assert advice == ["lr=0.4"] * is_overwritten
    for text in advice:
        assert session.control.wait_for(session.save(changes=parse_changes(text)), 60)
    session.resume()
    lab.wait()
    assert lab["rates"][2:4] == pytest.approx([0.4, 0.4 if line == "pass" else 0.2])
    assert len(session.control.warnings) == is_overwritten
