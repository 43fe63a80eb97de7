"""Each way of working out a figure gives one curve, with the right name and the right values."""

import ast
import math

import pytest
import torch
from lab import Lab, assert_exact

from interruptible_kernel._control.goal import Goal
from interruptible_kernel._errors import BadInput
from interruptible_kernel._metrics.labels import labelled_in
from interruptible_kernel._steering import best as best_module
from interruptible_kernel._steering.metric_names import check_metric

# `truth` has each evaluation's figures and weights, and `trained` each step's loss.
SETUP = """
torch.manual_seed(0)
model = nn.Linear(8, 3)
opt = torch.optim.SGD(model.parameters(), 0.5)
train_loader, val_loader = DataLoader(train_set, 48), DataLoader(Subset(val_set, range(31)), 31)
scaler, truth, trained = torch.amp.GradScaler("cpu"), collections.defaultdict(list), []
def cost_of(x, y):
    opt.zero_grad()
    tick()
    trained.append((value := F.cross_entropy(model(x), y)).item())
    return value
def epoch():
    for x, y in train_loader:
        loss = cost_of(x, y)
        loss.backward()
        opt.step()
def measure(x, y):
    scores = model(x).detach()
    a, b = F.cross_entropy(scores, y).item(), scores.softmax(1)[range(len(y)), y].mean().item()
    if len(y) == 31:
        truth["loss"].append(a); truth["acc"].append(b); truth["weights"].append(digest(model))
    return a, b
class Meter:
    sum = count = 0
    def update(self, value):
        self.sum += value; self.count += 1; self.avg = self.sum / self.count
def run_over(data):
    a = b = 0
    for x, y in data:
        one, other = measure(x, y)
        a += one; b += other
    return a, b
"""
EPOCHS = "for _ in range(3):\n    epoch()\n"
STEP = "    loss = cost_of(X[:48], Y[:48])\n    loss.backward()\n    opt.step()\n"
BOTH, LOSS = {"val_loss": "loss", "val_acc": "acc"}, {"val_loss": "loss"}
AS_A_DICT = "def evaluate(data):\n    a, b = run_over(data)\n    return {'loss': a, 'accuracy': b, 'seconds': 0.5 * a}"
# Functions, the cell, and the curves beside `loss`.
SHAPES = {
    "only printed": (
        "def test():\n    a, b = run_over(val_loader)\n    print('Average loss: {:.4f}, Accuracy: {}/{} ({:.2f}%)'.format(a, 3, 4, b))",  # noqa: E501
        EPOCHS + "    test()",
        BOTH,
    ),
    "returned and dropped": (
        "def check(data):\n    total_loss, correct = run_over(data)\n    return total_loss / 1, correct / 1",
        EPOCHS + "    check(val_loader)",
        BOTH,
    ),
    "returned, printed and named": (
        "def test():\n    loss, _ = run_over(val_loader)\n    print(f'Test loss: {loss}')\n    return loss",
        "for _ in range(3):\n    val_loss = test()\n    epoch()\n    print('val loss', val_loss)",
        LOSS,
    ),
    "under the training loss's name": (
        "def evaluate(data):\n    return run_over(data)",
        EPOCHS + "    loss, _ = evaluate(val_loader)",
        LOSS,
    ),
    "in a dict": (AS_A_DICT, EPOCHS + "    m = evaluate(val_loader)\n    print(f\"val acc {m['accuracy']}\")", BOTH),
    "in a dict of phases, before a step": (
        "def estimate():\n    return {split: run_over(val_loader)[0] for split in ['val']}",
        f"for i in range(6):\n    if i % 2 == 0:\n        losses = estimate()\n{STEP}",
        LOSS,
    ),
    "in a list, after a step": (
        "val_losses = []",
        f"for i in range(6):\n{STEP}    if i % 2:\n        val_losses.append(run_over(val_loader)[0])",
        LOSS,
    ),
    "in a meter": (
        "def validate(data):\n    losses = Meter()\n    for x, y in data:\n        model(x)\n        losses.update(measure(x, y)[0])",  # noqa: E501
        "for _ in range(3):\n    validate(val_loader)\n    epoch()",
        LOSS,
    ),
    "summed in the cell": (
        "",
        EPOCHS
        + "    s = 0\n    for x, y in val_loader:\n        s += measure(x, y)[1]\n    print('Acc: %.2f' % (s / 1))",
        {"val_acc": "acc"},
    ),
    "under names that a loop goes over": (
        "def both(data, old):\n    return zip(['Loss', 'Accuracy', 'Seconds'], [*run_over(data), time.time()])",
        "rows = None\n"
        + EPOCHS
        + "    rows = both(val_loader, rows)\n    for name, value in rows:\n        print(f'{name}: {value}')",
        BOTH,
    ),
    "in a dict that a comprehension makes": (
        "def evaluate(data):\n    found = run_over(data)\n    means = {k: v for k, v in zip(['loss', 'acc'], found)}\n    return {k: means[k] for k in means}",  # noqa: E501
        EPOCHS + "    evaluate(val_loader)",
        BOTH,
    ),
    "logged with its arguments apart": (
        "import logging\ndef check():\n    a, b = run_over(val_loader)\n    logging.info('val loss %.2f, val acc %.2f', a, b)",  # noqa: E501
        EPOCHS + "    check()",
        BOTH,
    ),
    "in a message that is filled in later": (
        "def check():\n    a, b = run_over(val_loader)\n    text = 'Val loss: {}, Val acc: {}'\n    print(text.format(a, b))",  # noqa: E501
        EPOCHS + "    check()",
        BOTH,
    ),
    "in a variable that held the training's figure": (
        "",
        EPOCHS
        + "    avg_loss = sum(trained[-2:]) / 2\n    print(f'Train loss: {avg_loss}')\n"
        + "    avg_loss = run_over(val_loader)[0]\n    print(f'Val loss: {avg_loss}')",
        LOSS,
    ),
    "in the loss's variable": (
        "",
        f"for i in range(6):\n{STEP}    if i % 2:\n        loss = run_over(val_loader)[0]\n        print('val loss:', loss)",  # noqa: E501
        LOSS,
    ),
}


def curves(session):
    table = session.metrics()
    shown = [curve.name for curve in session.history.curves() if curve.name != "lr"]
    return {name: pytest.approx([one for one in table[name] if not math.isnan(one)]) for name in shown}


def weights_in(lab, path):
    return lab["digest"](torch.load(path, weights_only=True)["objects"]["model"])


@pytest.fixture(autouse=True)
def any_cost(monkeypatch):
    monkeypatch.setattr(best_module, "_MOST_COST", 1e9)


@pytest.mark.parametrize(("functions", "cell", "expected"), SHAPES.values(), ids=SHAPES)
def test_a_validation_figure_has_one_curve_and_its_best_weights_are_kept(functions, cell, expected, tmp_path):
    lab = Lab(tmp_path, SETUP, functions)
    session, truth = lab.train(cell, finds_best=True), lab["truth"]
    assert curves(session) == {"loss": lab["trained"], **{name: truth[key] for name, key in expected.items()}}
    best = session.control.best
    values = truth[expected[best.goal.metric]]
    place = values.index(min(values, key=best.goal.rank))
    assert (best.value, weights_in(lab, best.path)) == (values[place], truth["weights"][place])


@pytest.mark.parametrize("name", ["only printed", "in a dict of phases, before a step"])
def test_a_resume_neither_repeats_nor_loses_a_point(name, tmp_path):
    functions, cell, expected = SHAPES[name]
    Lab(tmp_path, SETUP, functions).train(cell, stop_at=3)
    lab = Lab(tmp_path, SETUP, functions)
    found = curves(lab.train(cell, resume=True))
    assert_exact(lab)
    assert found == {"loss": lab["trained"], **{name: lab["truth"][key] for name, key in expected.items()}}


def test_one_function_is_told_apart_by_its_data_and_by_its_calls(tmp_path):
    lab = Lab(tmp_path, SETUP, "def test(data, k):\n    print(f'Test accuracy: {run_over(data)[1] / k}')")
    found = curves(lab.train(EPOCHS + "    test(train_loader, 1)\n    test(val_loader, 1)\n    test(val_loader, 2)"))
    assert found.keys() == {"loss", "train_acc", "test_acc", "test_acc (2)"}
    assert found["test_acc"] == lab["truth"]["acc"][::2]


def test_each_phase_has_its_curve_and_the_plain_name_stays_in_the_table(tmp_path):
    cell = """
for _ in range(3):
    for phase in ["train", "val"]:
        for x, y in train_loader:
            if phase == "train":
                cost_of(x, y).backward()
                opt.step()
        epoch_acc = torch.tensor(run_over(train_loader if phase == "train" else val_loader)[1])
        print(f"{phase} Acc: {100 * epoch_acc}")
"""
    lab = Lab(tmp_path, SETUP)
    found = curves(session := lab.train(cell))
    assert (found.keys(), found["val_epoch_acc"]) == ({"loss", "train_epoch_acc", "val_epoch_acc"}, lab["truth"]["acc"])
    assert found["val_epoch_acc"] == [one for one in session.metrics()["epoch_acc"] if not math.isnan(one)]


@pytest.mark.parametrize(
    "cell",
    [
        "for _ in range(3):\n    a, b = run_over(val_loader)\n    epoch()\n    print(f'val loss {a}')",
        EPOCHS + "    with average_parameters():\n        a, b = run_over(val_loader)\n    print(f'val loss {a}')",
        EPOCHS + "    print(f'val loss {run_over(val_loader)[0]}')\n    model.weight.data.mul_(0.9)",
    ],
)
def test_no_checkpoint_is_called_best_for_a_figure_of_other_weights(cell, tmp_path):
    lab = Lab(tmp_path, SETUP, "from contextlib import nullcontext as average_parameters")
    session = lab.train(cell, finds_best=True)
    assert (curves(session)["val_loss"], session.control.best) == (lab["truth"]["loss"], None)


@pytest.mark.parametrize("name", ["val_acc", "accuracy"])
def test_best_and_track_take_a_key_or_the_name_of_its_curve(name, tmp_path):
    lab, cell = Lab(tmp_path, SETUP, AS_A_DICT), EPOCHS + "    m = evaluate(val_loader)"
    check_metric(name, ast.parse(cell), lab.namespace)
    session, truth = lab.train(cell, best=Goal(name, goes_down=False), track=(name,)), lab["truth"]
    assert (curves(session), session.control.warnings) == ({name: truth["acc"]}, [])
    assert weights_in(lab, session.control.best.path) == truth["weights"][truth["acc"].index(max(truth["acc"]))]
    with pytest.raises(BadInput, match="no metric called `val_f1`"):
        check_metric("val_f1", ast.parse(cell), lab.namespace)


@pytest.mark.parametrize(
    "step",
    [
        "reward = 1.0; j = cost_of(x, y); j.backward(); opt.step()",
        "total_loss = cost_of(x, y); aux_loss = 0.0; scaler.scale(total_loss).backward(); scaler.step(opt); scaler.update()",  # noqa: E501
        "loss = cost_of(x, y); loss /= accumulation; loss.backward(); opt.step()",
        "loss = cost_of(x, y); loss.backward(); opt.step(); batch_loss = loss.item(); print(f'loss {sum(trained)}')",
        "if y is not None:\n        loss = cost_of(x, y); loss.backward(); opt.step()",
        "if y is None:\n        loss = 0\n    else:\n        loss = cost_of(x, y)\n    loss_value = loss.item(); back(loss); opt.step()",  # noqa: E501
        "loss = cost_of(x, y); loss.backward(); opt.step(); total += loss.item(); avg_loss = total / len(trained)",
        "update(x, y)",
        "opt.step(closure)",
    ],
)
def test_the_training_loss_is_charted_once_as_it_was_measured(step, tmp_path):
    functions = """
accumulation, total = 4, 0
def back(value):
    value.backward()
def update(x, y):
    scaler.scale(cost_of(x, y) / accumulation).backward(); scaler.step(opt); scaler.update()
def closure():
    (value := cost_of(x, y)).backward()
    return value
"""
    lab = Lab(tmp_path, SETUP, functions)
    session = lab.train(f"for x, y in [*train_loader] * 2:\n    {step}")
    assert curves(session) == {"loss": lab["trained"]}
    assert sum(len(curve.points) for curve in session.history.curves() if curve.name == "loss") == 4


def test_a_constant_stays_in_the_table_and_is_charted_once_it_moves(tmp_path):
    cell = f"for i in range(6):\n{STEP}    reward = float(i > 4)"
    stopped = Lab(tmp_path, SETUP).train(cell, stop_at=4)
    assert (curves(stopped).keys(), stopped.metrics()["reward"]) == ({"loss"}, [0.0] * 4)
    assert curves(Lab(tmp_path, SETUP).train(cell, resume=True))["reward"] == [0.0] * 5 + [1.0]


def test_a_figure_that_is_returned_under_another_spelling_has_one_curve(tmp_path):
    functions = "def test():\n    valid_acc = run_over(val_loader)[1]\n    return valid_acc, 1"
    cell = "for n in range(6):\n    epoch()\n    result = test()\n    if n % 3 == 2:\n        valid_acc, _ = result"
    assert curves(Lab(tmp_path, SETUP, functions).train(cell)).keys() == {"loss", "valid_acc"}


def test_a_result_keeps_the_name_that_its_function_printed(tmp_path):
    functions = """
loss_values = []
def train():
    scores = model(X[:48])
    F.cross_entropy(scores, Y[:48]).backward()
    opt.step()
    if len(X):
        model.eval()
        scores = model(X[:48])
    loss_val = F.cross_entropy(scores[24:], Y[24:48])
    print(f"loss_val: {loss_val.item()}")
    return loss_val.item()
"""
    lab = Lab(tmp_path, SETUP, functions)
    found = curves(lab.train("for _ in range(4):\n    loss_values.append(train())", finds_best=True))
    assert (found.keys(), found["val_loss"]) == ({"loss", "val_loss"}, lab["loss_values"])


@pytest.mark.parametrize("learns", ["epoch()", "cost_of(X, Y).backward(); opt.step()"])
def test_an_episode_has_its_whole_reward_and_its_length(learns, tmp_path):
    cell = f"""
for n in range(4):
    total_reward = 0
    for move in range(9):
        reward = 0.5
        total_reward += reward
        {learns}
        if move > n:
            episode_lengths.append(move + 1)
            break
    smooth_reward = total_reward / 4 + 1
"""
    found = curves(Lab(tmp_path, SETUP, "episode_lengths = []").train(cell))
    assert found.keys() == {"loss", "total_reward", "smooth_reward", "episode_lengths"}
    assert (found["total_reward"], found["episode_lengths"]) == ([1.0, 1.5, 2.0, 2.5], [2, 3, 4, 5])


def test_what_an_evaluation_gives_is_charted_whatever_its_label(tmp_path):
    cell = EPOCHS + "    a, b = evaluate(val_loader)\n    print(f'Gap: {np.mean(a)}, Lift: {b}')"
    lab = Lab(tmp_path, SETUP, "evaluate = run_over")
    assert curves(lab.train(cell)) == {"loss": lab["trained"], "Gap": lab["truth"]["loss"], "Lift": lab["truth"]["acc"]}


def test_an_agent_has_a_curve_for_each_loss_and_for_its_evaluation(tmp_path):
    functions = """
def update(n):
    critic_loss = cost_of(X, Y)
    critic_loss.backward()
    opt.step()
    if n % 2 == 0:
        actor_loss = cost_of(X[:9], Y[:9])
        actor_loss.backward()
        opt.step()
def play():
    return measure(X[:31], Y[:31])[1]
def eval_agent():
    mean_reward = 0.0
    for _ in range(2):
        mean_reward += play() / 2
    return mean_reward
"""
    lab = Lab(tmp_path, SETUP, functions)
    found = curves(lab.train("for n in range(6):\n    update(n)\n    if n % 2:\n        eval_agent()"))
    assert found.keys() == {"critic_loss", "actor_loss", "eval_reward"}
    assert found["eval_reward"] == lab["truth"]["acc"][::2]


def test_a_variable_that_holds_both_phases_in_turn_is_charted_by_its_labels(tmp_path):
    functions, cell, _ = SHAPES["in a variable that held the training's figure"]
    assert curves(Lab(tmp_path, SETUP, functions).train(cell)).keys() == {"loss", "val_loss"}


def test_what_is_no_curve_gets_none(tmp_path):
    cell = """
for n in range(3):
    epoch()
    if n == 0:
        old = run_over(val_loader)[0]
    print(f"val loss {old}, best val acc {n / 3}, time: {n / 7}, loss at epoch {n / 9}")
    print(f"cost time: {n / 11}")
    for kind, share in {"cat": n / 13}.items():
        print(f"{kind}: {share}")
    for x, y in val_loader:
        print(f"val loss {measure(x, y)[0]}")
    for kind in range(3):
        print(f"accuracy: {model(X)[0, kind]}")
print(f"test loss {run_over(val_loader)[0]}")
"""
    assert curves(Lab(tmp_path, SETUP).train(cell)).keys() == {"loss"}


@pytest.mark.parametrize(
    ("message", "labels"),
    [
        ("print('LOSS train {} valid {}'.format(a, b))", {"a": "loss train", "b": "val loss"}),
        ("log('[D loss: %f] [%d%%] Acc@1 %.1f' % (a, n, b))", {"a": "d loss", "b": "acc1"}),
        ("print(f'Loss after {n} batches: {a}', 'F1 score =', b)", {"a": "loss", "b": "f1 score"}),
        ("print(f'Accuracy on the test images: {a}')", {"a": "test acc"}),
        ("print(f'Validation loss decreased ({a} --> {b}). Best acc {c}, loss scale {d}')", {}),
    ],
)
def test_labels(message, labels):
    found = labelled_in(ast.parse(message).body[0])
    assert {ast.unparse(one.value): one.label for one in found if one.is_a_measure} == labels


def test_two_values_under_one_label_are_told_apart():
    found = labelled_in(ast.parse("print(f'gap: {a} / {b}')").body[0])
    assert [one.label for one in found] == ["gap", "gap (2)"]


@pytest.mark.parametrize("stop_at", [None, 2, 7])
@pytest.mark.parametrize("above", ["", "val_loss = float('inf')", "model(X); val_loss = 0", "model(X)"])
@pytest.mark.parametrize("loop", ["    learn(model, opt, X, Y)", "    for _ in [0]:\n        learn(model, opt, X, Y)"])
def test_a_value_from_before_the_first_step_is_not_charted_as_new(loop, above, stop_at, tmp_path):
    cell = f"{above}\nfor i in range(12):\n{loop}\n    if i % 5 == 4:\n        val_loss = model(X).var().item()"
    lab = Lab(tmp_path, SETUP, "val_loss = 77.0")
    session = lab.train(cell, stop_at=stop_at)
    if stop_at:
        session = Lab(tmp_path, SETUP, "val_loss = 77.0").train(cell, resume=True)
    table = session.metrics()
    assert [step for step, value in zip(table["step"], table["val_loss"], strict=True) if value == value] == [5, 10]
