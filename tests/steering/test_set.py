"""A set reaches each later step, whoever else writes the setting, and survives a resume bit for bit."""

import importlib

import pytest
import torch
from lab import Lab, assert_exact

from interruptible_kernel._control import runs
from interruptible_kernel._control.changes import parse_changes
from interruptible_kernel._control.options import Every
from interruptible_kernel._errors import BadInput

pytestmark = pytest.mark.core

# `used` has the settings of each group as each step saw them.
SETUP = """
from torch.optim.lr_scheduler import *
used = []
class Spy(torch.optim.SGD):
    def step(self, closure=None):
        used.append([(float(g["lr"]), g["weight_decay"], g["momentum"]) for g in self.param_groups])
        return super().step(closure)
model = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 3))
opt = Spy(model.parameters(), 0.1, momentum=0.5)
"""
GROUPS = "opt = Spy([{'params': model[0].parameters(), 'lr': 0.01}, {'params': model[1].parameters()}], 0.1, 0.5)\n"
CELL = "for it in range(12):\n    {}\n    learn(model, opt, X, Y)\n    {}\n"
PLAIN, STEPPED = CELL.format("pass", "pass"), CELL.format("pass", "sched.step()")
BY_HAND = CELL.format("for g in opt.param_groups: g['lr'] = 0.1 / (1 + it)", "pass")
SEQUENTIAL = "sched = SequentialLR(opt, [LinearLR(opt, 0.5, 1, 6), CosineAnnealingLR(opt, 9, 0.001)], [6])"
SCHEDULES = {
    "none": ("", PLAIN),
    **{
        text.partition("(")[0]: (f"sched = {text}", STEPPED)
        for text in [
            "LambdaLR(opt, lambda n: 0.9**n)",
            "MultiplicativeLR(opt, lambda n: 0.9)",
            "StepLR(opt, 3, 0.5)",
            "MultiStepLR(opt, [2, 8])",
            "ConstantLR(opt, 0.5, 7)",
            "LinearLR(opt, 0.1, 1, 8)",
            "ExponentialLR(opt, 0.9)",
            "PolynomialLR(opt, 14, 2)",
            "CosineAnnealingLR(opt, 7, 0.001)",
            "CosineAnnealingWarmRestarts(opt, 3, 2, 0.001)",
            "CyclicLR(opt, 0.01, 0.1, 3)",
            "OneCycleLR(opt, 0.1, 13)",
            "ChainedScheduler([ConstantLR(opt, 0.5, 7), ExponentialLR(opt, 0.9)])",
        ]
    },
    "SequentialLR": (SEQUENTIAL, STEPPED),
    "Plateau": ("sched = ReduceLROnPlateau(opt, patience=2, min_lr=0.005)", CELL.format("pass", "sched.step(1)")),
    "closed form": ("sched = StepLR(opt, 3, 0.5)", CELL.format("pass", "sched.step(it + 1)")),
    "groups": (GROUPS + "sched = OneCycleLR(opt, [0.01, 0.1], 13)", STEPPED),
    "a tensor": ("opt = Spy(model.parameters(), torch.tensor(0.1))\nsched = LambdaLR(opt, lambda n: 0.9**n)", STEPPED),
    "made in the cell": ("", "opt = Spy(model.parameters(), 0.1)\nsched = OneCycleLR(opt, 0.1, 13)\n" + STEPPED),
    "in a function": (
        "def fit():\n    opt = Spy(model.parameters(), 0.1)\n    sched = CyclicLR(opt, 0.01, 0.1, 3)\n    "
        + STEPPED.replace("\n", "\n    "),
        "fit()",
    ),
    "in an object": (
        "model.own = {'opt': opt, 'sched': LambdaLR(opt, lambda n: 0.9**n)}\ndel opt",
        "for it in range(12):\n    learn(model, model.own['opt'], X, Y)\n    model.own['sched'].step()",
    ),
}
HELD = {
    "by hand": ("", BY_HAND),
    "from the present rate": ("", CELL.format("pass", "opt.param_groups[0]['lr'] *= 0.9")),
    "in a helper": (
        "def adjust(o, n):\n    for group in o.param_groups:\n        group.update(lr=0.1 / (1 + n // 6))",
        CELL.format("if it % 6 == 0: adjust(opt, it)", "pass"),
    ),
    "a subclass": (
        "class Own(LRScheduler):\n    def get_lr(self): return [0.1 / (1 + self.last_epoch)]\nsched = Own(opt)",
        STEPPED,
    ),
    "another library's": ("sched = torch.optim.swa_utils.SWALR(opt, 0.01, 8)", STEPPED),
    "inside a closure": (
        "def closure(it):\n    opt.param_groups[0]['lr'] = 0.1 / (1 + it)\n"
        "class Late(Spy):\n    def step(self, closure):\n        closure()\n        super().step()\n"
        "opt = Late(model.parameters(), 0.1)",
        "for it in range(12):\n    model(X).mean().backward()\n    tick()\n    opt.step(lambda: closure(it))",
    ),
}
SCHEDULES |= HELD


def asking(lab, at, text):
    lab.plan[lab.ticks + at] = lambda: runs.current.session.save(changes=parse_changes(text))


def trained(folder, setup, cell, sets=(), **options):
    lab = Lab(folder, SETUP + setup)
    for at, text in dict(sets).items():
        asking(lab, at, text)
    lab.train(cell, **options)
    return lab


def outcome(lab):
    return lab.session.control.changes_outcome


def rates(lab, group=-1):
    return [step[group][0] for step in lab["used"]]


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("name", SCHEDULES)
def test_the_rest_of_the_schedule_is_rescaled_and_resumes_exactly(name, tmp_path):
    setup, cell = SCHEDULES[name]
    plain = Lab(tmp_path / "plain", SETUP + setup)
    plain.run(cell)
    before = {group: rates(plain, group) for group in (0, -1)}
    whole = trained(tmp_path / "whole", setup, cell, {4: "lr=0.004"})
    # A schedule that assigns the rate at the top of a step has yet to move on.
    factor = 0.004 / before[-1][3 if name in ("by hand", "inside a closure") else 4]
    for group in (0, -1):
        expected = [rate * (factor if step >= 4 else 1) for step, rate in enumerate(before[group])]
        assert rates(whole, group) == pytest.approx(expected, rel=1e-5)
    assert ("each step uses" in outcome(whole), whole.session.control.warnings) == (name in HELD, [])
    expected = whole.digest("model, used")

    lab = trained(tmp_path / "parts", setup, cell, {4: "lr=0.004"}, stop_at=5)
    lab.train(cell, stop_at=2, resume=True)
    said = lab.said
    lab = Lab(tmp_path / "parts", SETUP + setup, seed=1)
    lab.train(cell, resume=True)
    assert_exact(lab)
    assert lab.digest("model, used") == expected
    assert "override" not in said + lab.said
    assert "overwritten" not in said + lab.said


def test_the_chart_has_the_rate_that_a_held_step_used(tmp_path):
    lab = trained(tmp_path, "", BY_HAND, {4: "lr=0.004"})
    assert lab.session.metrics()["lr"] == pytest.approx(rates(lab))


def test_groups_keep_their_ratios_also_through_zero(tmp_path):
    setup = GROUPS + "opt.param_groups[1]['weight_decay'] = 0.1"
    lab = trained(tmp_path, setup, PLAIN, {2: "lr=0,weight_decay=0", 4: "lr=0.5,weight_decay=0.2,momentum=0"})
    assert lab["used[2]"] == [(0, 0, 0.5)] * 2
    assert lab["used[4]"] == [(pytest.approx(0.05), 0, 0), (0.5, 0.2, 0)]
    assert "keep their ratios" in outcome(lab)


@pytest.mark.parametrize("cell", [STEPPED, BY_HAND], ids=["scheduler", "by hand"])
def test_a_schedule_outlasts_a_rate_of_zero(cell, tmp_path):
    setup = "sched = LambdaLR(opt, lambda n: 1 / (1 + n))"
    found = rates(trained(tmp_path, setup, cell, {2: "lr=0", 4: "lr=0.01"}))
    first = 4 if cell is BY_HAND else 5
    assert found[2:] == pytest.approx([0, 0, *(0.01 * first / (1 + n) for n in range(4, 12))])


def test_with_no_checkpoint_it_applies_from_the_first_step_where_a_warm_up_is_at_zero(tmp_path):
    setup, options = "sched = LambdaLR(opt, lambda n: min(n / 4, 1))", {"changes": parse_changes("lr=0.02")}
    lab = trained(tmp_path, setup, STEPPED, resume=True, stop_at=2, **options)
    assert "It is at 0 now, so 0.02 takes the place of its base rate, 0.1" in lab.said
    assert rates(trained(tmp_path, setup, STEPPED, resume=True, **options)) == [0, 0.005, 0.01, 0.015] + [0.02] * 8


def test_it_waits_for_an_optimizer_that_the_cell_makes_later(tmp_path):
    cell = "for i in range(3): n = i\ndel opt\nfor fold in range(1):\n    opt = Spy(model.parameters(), 0.1)\n    "
    lab = trained(tmp_path, "", cell + PLAIN.replace("\n", "\n    "), resume=True, changes=parse_changes("lr=0.02"))
    assert rates(lab) == [0.02] * 12


def test_momentum_is_held_against_a_one_cycle_schedule(tmp_path):
    lab = trained(tmp_path, "sched = OneCycleLR(opt, 0.1, 13)", STEPPED, {4: "momentum=0.3"})
    assert [step[0][2] for step in lab["used"]][4:] == [0.3] * 8
    assert "`OneCycleLR` also sets it" in outcome(lab)


def test_code_that_cannot_be_seen_to_write_the_rate_is_caught_and_then_held_against(tmp_path):
    cell = CELL.format("dict.__setitem__(opt.param_groups[0], 'lr', 0.1)", "pass")
    lab = trained(tmp_path, "", cell, {4: "lr=0.01", 8: "lr=0.01"})
    assert lab.said.count("Your code has overwritten `lr`, which was set at step 4") == 1
    assert rates(lab) == pytest.approx([0.1] * 8 + [0.01] * 4)


def test_reading_the_rate_or_assigning_it_before_the_loop_is_no_schedule(tmp_path):
    cell = CELL.format("row = {}", "row['lr'] = opt.param_groups[0]['lr']")
    lab = trained(tmp_path, "", "for g in opt.param_groups: g['lr'] = 0.2\n" + cell, {4: "lr=0.01"})
    assert (outcome(lab), lab["row"]) == ("From step 5: `lr` was 0.2 and is now 0.01.", {"lr": 0.01})


def test_a_later_optimizer_is_named_and_a_later_scheduler_is_not(tmp_path):
    cell = CELL.format("if it == 6: sched = StepLR(opt, 1)", "if it >= 6: sched.step()")
    lab = trained(tmp_path, "", cell + "opt = Spy(model.parameters(), 0.3)\n" + PLAIN, {4: "lr=0.01"})
    (warning,) = lab.session.control.warnings
    assert "Another optimizer (Spy, lr 0.3) has begun to train at step 13" in warning


def test_an_error_inside_a_held_step_does_not_scale_the_rate_twice(tmp_path, monkeypatch):
    # By the loop's count: once any plain SGD has been made, torch calls the hook a second time, for the base class.
    setup = "opt.register_step_pre_hook(lambda *_: 1 / (os.environ.get('FAILS') != str(it)) and None)"
    cell = CELL.format("pass", "opt.param_groups[0]['lr'] *= 0.9")
    expected = rates(trained(tmp_path / "whole", setup, cell, {4: "lr=0.01"}))
    monkeypatch.setenv("FAILS", "7")
    with pytest.raises(ZeroDivisionError):
        trained(tmp_path, setup, cell, {4: "lr=0.01"})
    monkeypatch.delenv("FAILS")
    assert Lab._latest["opt.param_groups[0]['lr']"] == pytest.approx(0.1 * 0.9**7)
    assert rates(trained(tmp_path, setup, cell, resume=True)) == expected
    assert not importlib.import_module("torch.optim.optimizer")._global_optimizer_pre_hooks


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::UserWarning")
@pytest.mark.parametrize("line", ["pass", "opt.param_groups[0]['lr'].mul_(0.5)"])
def test_a_compiled_step_takes_a_set(line, tmp_path):
    setup = "w = nn.Parameter(torch.zeros(()))\nopt = torch.optim.Adam([w], torch.tensor(1.0))\n"
    setup += "step = torch.compile(opt.step, backend='eager')"
    body = ["opt.zero_grad()", "w.neg().backward()", "tick()", "step()", "used.append(w.item())", line]
    lab = trained(tmp_path, setup, "for it in range(5):\n    " + "\n    ".join(body), {2: "lr=0.1"})
    assert lab["np.diff(used)[1:].tolist()"] == pytest.approx([0.1] * 3 if line == "pass" else [0.1, 0.05, 0.025], 1e-3)


def test_an_optimizer_that_cannot_be_read_fails_no_checkpoint(tmp_path):
    setup = "class Odd(Spy):\n    __hash__ = None\nopt = Odd(model.parameters(), 0.1)"
    assert "can reach no optimizer" in str(outcome(trained(tmp_path, setup, PLAIN, {2: "lr=1"}, stop_at=4)))
    assert_exact(trained(tmp_path, setup, PLAIN, resume=True))


TWO = "opt_g, opt_d = opt, torch.optim.Adam(model[0].parameters()); del opt"
OF_TWO = """for it in range(6):
    for o in (opt_g, opt_d):
        o.zero_grad()
    learn(model, opt_g, X, Y)
    opt_d.step()"""


def test_one_optimizer_can_be_picked(tmp_path):
    lab = trained(tmp_path, TWO, OF_TWO, {2: "opt_d.lr=0.5,lr=0.25,betas=(0.5,0.9)"})
    assert lab["[(g['lr'], g.get('betas')) for o in (opt_g, opt_d) for g in o.param_groups]"] == [
        (0.25, None),
        (0.5, (0.5, 0.9)),
    ]
    assert "`opt_d.betas` was (0.9,0.999) and is now (0.5,0.9)" in outcome(lab)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("weight_decai=1", "Did you mean `weight_decay`"),
        ("opt_g.betas=(0.5,0.9)", "`opt_g` has no setting `betas`.* are `lr`, `momentum`"),
        ("amsgrad=1", "no setting `amsgrad`"),
        ("opt_x.lr=1", "The choices are `opt_d` and `opt_g`"),
        ("betas=0.5", r"takes 2 numbers, as in `betas=\(0.9,0.999\)`"),
        ("eps=(1,2)", "takes one number"),
        ("betas=(0.5,1)", "below 1"),
    ],
)
def test_bad_input_changes_nothing(text, message, tmp_path):
    lab = trained(tmp_path, TWO, OF_TWO, {2: f"lr=0.5,{text}"}, stop_at=4)
    assert (type(outcome(lab)), rates(lab)) == (BadInput, [0.1] * 4)
    lab, state = Lab(tmp_path, SETUP + TWO, seed=1), "model, opt_g, opt_d, used, torch.get_rng_state()"
    before, files = lab.digest(state), sorted(tmp_path.rglob("attempt*/*"))
    guarded = "try:\n    " + OF_TWO.replace("\n", "\n    ") + "\nexcept Exception: pass"
    with pytest.raises(BadInput, match=f"Cannot resume with this `--set`.*{message}.*Nothing was changed"):
        lab.train(guarded, source=next(tmp_path.rglob("*4.pt")), changes=parse_changes(f"lr=0.5,{text}"))
    assert (lab.digest(state), sorted(tmp_path.rglob("attempt*/*"))) == (before, files)


@pytest.mark.parametrize(
    ("setup", "cell", "message"),
    [
        ("", "for it in range(3):\n    model(X).sum().backward()\n    tick()", "can reach no optimizer"),
        ("opt = torch.optim.RMSprop(model.parameters())", PLAIN, "made without momentum"),
    ],
)
def test_a_start_with_a_set_that_cannot_be_made_trains_nothing(setup, cell, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        trained(tmp_path, setup, cell, resume=True, changes=parse_changes("momentum=0.9"))
    assert (Lab._latest.ticks, list(tmp_path.rglob("*.pt"))) == (0, [])


@pytest.mark.parametrize("name", ["OneCycleLR", "by hand"])
def test_the_same_line_again_does_not_rescale_again(name, tmp_path):
    (setup, cell), line = SCHEDULES[name], {"resume": True, "changes": parse_changes("lr=0.004")}
    expected = trained(tmp_path / "whole", setup, cell, {4: "lr=0.004", 8: "lr=0.03"}).digest("model, used")
    trained(tmp_path, setup, cell, stop_at=4)
    trained(tmp_path, setup, cell, stop_at=2, **line)
    lab = trained(tmp_path, setup, cell, {2: "lr=0.03"}, stop_at=3, **line)
    assert "`lr=0.004` was set at step 4, and is not set again" in lab.said
    lab.train(cell, **line)
    assert_exact(lab)
    assert lab.digest("model, used") == expected
    lab.train(cell, **line)
    assert "not used" not in lab.said


def test_a_set_on_a_resume_is_saved_at_once_and_its_steps_are_not_expected_to_repeat(tmp_path):
    lab = Lab(tmp_path, SETUP)
    lab.plan[8] = lambda: lab["opt"].step() or 1 / 0
    with pytest.raises(ZeroDivisionError):
        lab.train(PLAIN.replace("learn", "loss = learn"), every=Every(4, None))
    lab, saved = Lab(tmp_path, SETUP), []
    lab.plan[1] = lambda: saved.append(torch.load(lab.session.control.checkpoint.path, weights_only=True))
    lab.train(PLAIN.replace("learn", "loss = learn"), resume=True, changes=parse_changes("lr=0.004"))
    assert saved[0]["objects"]["opt"]["param_groups"][0]["lr"] == 0.004
    assert_exact(lab)
    assert "repeated" not in lab.said


@pytest.mark.parametrize("name", ["OneCycleLR", "by hand"])
def test_going_back_to_before_a_set_undoes_it(name, tmp_path):
    setup, cell = SCHEDULES[name]
    expected = trained(tmp_path / "whole", setup, cell).digest("model, used")
    lab = trained(tmp_path, setup, cell, {4: "lr=0.004"}, stop_at=6, every=Every(2, None), keep=9)
    lab.train(cell, source=min(tmp_path.glob("train_runs/**/*2.pt")))
    assert (lab.digest("model, used"), "override" in lab.said) == (expected, False)


def test_going_back_with_the_same_set_makes_it_again(tmp_path):
    setup, line = "sched = ExponentialLR(opt, 0.5)", parse_changes("lr=0.4")
    source = trained(tmp_path, setup, STEPPED, resume=True, changes=line, stop_at=2).session.control.checkpoint.path
    assert rates(trained(tmp_path, setup, STEPPED, source=source, changes=line))[:4] == [0.4, 0.2, 0.4, 0.2]


def test_a_finished_run_says_that_the_set_was_not_used_unless_it_goes_on(tmp_path):
    trained(tmp_path, "", PLAIN)
    lab = trained(tmp_path, "", PLAIN, resume=True, changes=parse_changes("lr=0.004"))
    assert "`--set lr=0.004` was not used, since the run has no steps left" in lab.session.control.warnings[0]
    assert lab["opt.param_groups[0]['lr']"] == 0.1
    lab = trained(tmp_path, "", PLAIN.replace("12", "14"), resume=True, changes=parse_changes("lr=0.004"))
    assert rates(lab) == [0.1] * 12 + [0.004] * 2


@pytest.mark.parametrize(
    ("setup", "cell", "before", "after"),
    [
        (
            "opt = torch.optim.AdamW(model.parameters(), betas=(0.8, 0.9))\nsched = OneCycleLR(opt, 0.2, 13)",
            STEPPED,
            {"optimizer": "AdamW", "lr": 0.2, "betas": [0.8, 0.9], "scheduler": "OneCycleLR"},
            {"lr": 0.004, "weight_decay": 0},
        ),
        (
            SEQUENTIAL,
            STEPPED,
            {"optimizer": "Spy", "lr": 0.1, "momentum": 0.5, "scheduler": "SequentialLR"},
            {"lr": 0.004, "weight_decay": 0},
        ),
        (
            "",
            "opt = torch.optim.SGD(model.parameters(), 0.3, 0.9, nesterov=True)\n" + BY_HAND,
            {"optimizer": "SGD", "lr": 0.3, "momentum": 0.9, "nesterov": True},
            {"lr": 0.004, "weight_decay": 0},
        ),
        (
            TWO,
            OF_TWO,
            {"opt_d.optimizer": "Adam", "opt_d.lr": 0.001, "opt_g.optimizer": "Spy", "opt_g.lr": 0.1}
            | {"opt_g.momentum": 0.5},
            {"opt_d.lr": 0.004, "opt_g.lr": 0.004, "opt_d.weight_decay": 0, "opt_g.weight_decay": 0},
        ),
    ],
)
def test_the_settings_that_tell_attempts_apart(setup, cell, before, after, tmp_path):
    seen = []

    def look():
        seen.append(runs.current.session._checkpointer.steering.tuner.settings())

    lab = Lab(tmp_path, SETUP + setup)
    lab.plan |= {2: look, 4: look}
    asking(lab, 3, "lr=0.004,weight_decay=0")
    lab.train(cell, stop_at=5)
    lab = Lab(tmp_path, SETUP + setup)
    lab.plan[1] = look
    lab.train(cell, resume=True)
    assert seen == [before, before | after, before | after]
