"""What is charted, and what that costs."""

import csv
import math
import weakref
from html.parser import HTMLParser

from kernel import SETUP, loop
from lab import Lab

from interruptible_kernel._control.status import Bar, Status
from interruptible_kernel._health import resources
from interruptible_kernel._health.shortage import ShortageMonitor
from interruptible_kernel._metrics.history import MetricHistory
from interruptible_kernel._notebook.panel import card

EPOCH_FIGURES = """
history = {"val_acc": []}
for epoch in range(2):
    running_loss = 0.0
    for x, y in loader:
        loss = F.cross_entropy(model(x), y)
        loss.backward(); opt.step()
        running_loss += loss.item()
        margin = x.max()
    val_loss = running_loss / 6
    history["val_acc"].append(0.5 + epoch)
"""


def present(table, name):
    return {step: value for step, value in zip(table["step"], table[name], strict=True) if not math.isnan(value)}


def test_losses_epoch_figures_and_the_learning_rate_are_found(tmp_path):
    table = Lab(tmp_path, SETUP).train(EPOCH_FIGURES).metrics()
    assert sorted(table) == ["loss", "lr", "step", "val_acc", "val_loss"]
    assert (present(table, "val_acc"), table["lr"]) == ({6: 0.5, 12: 1.5}, [0.001] * 12)
    assert present(table, "val_loss")[6] == sum(table["loss"][:6]) / 6


def test_track_chooses_and_a_typo_is_named(tmp_path):
    lab = Lab(tmp_path, SETUP)
    assert sorted(lab.train(EPOCH_FIGURES, track=("margin", "val_loss", "typo")).metrics()) == [
        "margin",
        "step",
        "val_loss",
    ]
    assert "never saw a number in `typo`" in lab.said


def test_a_loss_with_no_name_is_caught_at_backward_and_no_graph_is_kept(tmp_path):
    lab, graphs = Lab(tmp_path, SETUP + "def note(value):\n    tick.kept(value)\n    return value"), []
    lab["tick"].kept = lambda value: graphs.append(weakref.ref(value))
    lab.plan[3] = lambda: graphs.append([reference() for reference in graphs])
    table = lab.train("for x, y in loader:\n    tick()\n    note(model(x).sum()).backward()\n    opt.step()").metrics()
    assert (len(present(table, "loss")), graphs[2]) == (6, [None, None])


def test_a_logged_value_outranks_a_variable_of_its_name(tmp_path):
    table = Lab(tmp_path, SETUP + "import interruptible_kernel as ik").train(loop(1, "ik.log(loss=9, lr=7)")).metrics()
    assert (table["loss"], table["lr"]) == ([9] * 6, [7] * 6)


def test_a_resume_keeps_the_charts_and_is_marked(tmp_path):
    Lab(tmp_path, SETUP).train(loop(2), stop_at=8)
    status = Lab(tmp_path, SETUP).train(loop(2), resume=True).control.status()
    assert (len(status.curves[0].points), status.resumed_at, status.saved_at) == (12, (8,), (8, 12))
    assert status.bars == (Bar("epoch", 2, 2), Bar("batch", 6, 6))


def chart_of(values):
    metrics = MetricHistory()
    for step, value in enumerate(values):
        metrics.queue.append((step, "loss", value))
        if step % 5000 == 0:
            metrics.drain()
    metrics.drain()
    return metrics.curves()[0], card.whole(Status("run", step=len(values), curves=metrics.curves()))


def test_a_chart_stays_one_size_and_keeps_spikes_and_nan():
    charts = []
    for count in (10_000, 1_000_000):
        values = [1 + math.sin(step) / 2 for step in range(count)]
        values[7777], values[8888] = 40.0, math.nan
        charts.append(chart_of(values))
    for curve, html in charts:
        assert (max(point.high for point in curve.points), len(curve.points) <= 240) == (40.0, True)
        assert "not finite at step 8,888" in html
    assert len(charts[1][1]) < 1.3 * len(charts[0][1])


def test_users_names_stay_text_in_the_panel_and_the_csv(tmp_path):
    names = ["<img src=x onerror=alert(1)>", '"><script>', "=1+1", "a,b\nc", "'quoted", "step"]
    lab = Lab(tmp_path, f"import interruptible_kernel as ik\nnames = {names!r}")
    session = lab.train("for _ in range(3):\n    ik.log(**dict.fromkeys(names, 2))")
    assert list(session.metrics())[1:] == [*names[:-1], "step_"]
    with open(next(tmp_path.rglob("metrics.csv")), newline="") as file:
        assert [row[1] for row in csv.reader(file)][3] == "'=1+1"
    tags, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag + " onerror" * ("onerror" in dict(attributes)))
    parser.feed(
        card.whole(Status(names[0], curves=session.control.status().curves, warnings=(names[0],), error=names[1]))
    )
    assert tags == {"style", "div", "span", "b", "svg", "path", "g", "text", "i", "img"}


def test_a_containers_limit_counts_and_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_control_groups", lambda controller: [tmp_path])
    for name, text in {
        "memory.max": 10**9,
        "memory.current": 99 * 10**7,
        "memory.stat": f"inactive_file {10**7}",
        "cpu.max": "50000 100000",
    }.items():
        (tmp_path / name).write_text(str(text))
    used = resources.Meter().read([])
    assert (used.memory_limit, used.memory_left, used.is_container, used.cores) == (10**9, 2 * 10**7, True, 0.5)
    memory, disk = ShortageMonitor().look(used, 1, tmp_path, checkpoint_size=2**60)
    assert ("20.0 MB of the container's 1.0 GB" in memory.text, memory.calls_for_a_checkpoint) == (True, True)
    assert ("disk is nearly full" in disk.text, disk.calls_for_a_checkpoint) == (True, False)
