"""A chart's arithmetic, on seeded random runs, read back from what is drawn."""

import base64
import itertools
import math
import random
import re
from xml.etree import ElementTree

import pytest

from interruptible_kernel._control.status import Status
from interruptible_kernel._metrics.history import EpochMarks, Series
from interruptible_kernel._notebook.panel import chart, lines
from interruptible_kernel._notebook.panel.axis import Axis

SEEDS = range(12)


def curve_of(values, name="loss", steps=None):
    series = Series()
    for step, value in zip(steps or itertools.count(1), values, strict=False):
        series.add(step, value)
    return series.curve(name)


def drawn(curve, step=0):
    return chart.charts(Status("run", step=step, curves=(curve,))).lasting


def path(html, kind):
    """Its corners, in thousandths of the width and of the height."""
    corners = []
    for verb, numbers in re.findall(r"([MLHV])([-\d ]+)", re.search(f'class="ik-{kind}"[^>]* d="(.*?)"', html)[1]):
        numbers = list(map(int, numbers.split()))
        if verb in "HV":
            numbers.insert(verb == "H", corners[-1][verb == "H"])
        corners += zip(numbers[::2], numbers[1::2], strict=True)
    return corners


def falling(seed):
    rng = random.Random(seed)
    count = [60, 200, 700, 5000][seed % 4]
    return rng, [(0.4 + 1.6 * math.exp(-3 * n / count)) * rng.uniform(0.9, 1.1) for n in range(count)]


@pytest.mark.parametrize("seed", SEEDS)
def test_smoothing_knows_no_later_value_and_stays_among_the_values_of_its_own_steps(seed):
    rng, values = falling(seed)
    cut = rng.randrange(len(values))
    other = values[:cut] + [rng.choice([0, -50, 1e9]) * rng.random() for _ in values[cut:]]
    points, changed = (lines.thinned(curve_of(one).points) for one in (values, other))
    before = sum(point.last <= cut for point in points)
    assert lines.levels(points)[:before] == lines.levels(changed)[:before]
    for point, level in zip(changed, lines.levels(changed), strict=True):
        assert min(own := other[point.first - 1 : point.last]) <= level <= max(own)
    assert all(other[step - 1] == value for step, value in lines.outline(changed))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("odd", [40.0, 1e30, -1000.0])
def test_one_odd_value_is_drawn_at_its_step_can_be_read_and_flattens_nothing(seed, odd):
    rng, values = falling(seed)
    step, count = rng.randrange(9, len(values) - 9), len(values)
    values[step - 1] = odd
    html = drawn(curve_of(values))
    place = round(1000 * step / count), 0 if odd > 0 else 1000
    assert place in path(html, "raw" if count > lines.MOST_DRAWN else "line")
    shown = {40.0: "40", 1e30: "1e30", -1000.0: "-1,000"}[odd]
    assert re.search(f'data-says="[^"]* {shown} at (step )?{step:,}\\b', html)
    assert f"{'max' if odd > 0 else 'min'} {shown}" in re.sub("<.*?>", "", html, flags=re.S)
    rest = [y for x, y in path(html, "line") if (x, y) != place]
    assert max(rest) - min(rest) > 450
    if count > lines.MOST_DRAWN:
        assert 0.35 < min(levels := lines.levels(lines.thinned(curve_of(values).points))) < max(levels) < 2.2


@pytest.mark.parametrize("seed", SEEDS)
def test_a_blow_up_of_any_length_leaves_room_for_what_came_before(seed):
    rng, values = falling(seed)
    sound, growth = len(values), rng.uniform(1.5, 9)
    values += [min(growth ** min(n, 300), 10.0 ** (3 + seed)) for n in range(rng.randrange(20, 3 * sound))]
    line = path(drawn(curve_of(values)), "line")
    before = [y for x, y in line if x < 1000 * sound / len(values)]
    assert (max(before) - min(before) > 150, line[-1][1]) == (True, 0)


def test_a_zero_keeps_the_log_scale_and_does_not_flatten_a_plateau():
    values = [10 * 0.99**n for n in range(1500)]
    values[700] = 0.0
    axis = Axis("loss", [curve_of(values).points])
    assert axis.place(1e-5) - axis.place(1e-3) > 200
    assert (axis.place(0), axis.ticks()[0]) == (1000, (0.0, "0"))
    plateau = [0.6931 + 1e-4 * math.sin(n / 9) for n in range(100)]
    axis = Axis("loss", [curve_of([*plateau, 0.0, *plateau]).points])
    assert axis.place(0.6930) - axis.place(0.6932) > 500


@pytest.mark.parametrize("name", ["val_acc", "reward"])
def test_a_figure_that_simply_grows_gets_a_plain_axis(name):
    for values in ([0.1, 0.8, *(0.9 + n / 1000 for n in range(30))], [0.01 + n * n / 20 for n in range(100)]):
        axis = Axis(name, [curve_of(values).points])
        assert (axis.is_log, axis.upper_edge, axis.lower_edge) == (False, 0, 1000)


def test_ticks_differ_say_their_value_and_keep_their_order_at_any_scale():
    rng = random.Random(0)
    for _ in range(400):
        centre = rng.choice([-1, 0, 1, 1]) * 10 ** rng.uniform(-12, 12)
        spread = (abs(centre) or 1) * 10 ** rng.uniform(-7, 2)
        values = [centre + spread * rng.random() ** rng.choice([1, 9]) for _ in range(rng.randint(2, 40))]
        axis = Axis("loss", [curve_of(values).points])
        ticks = [(value, float(text.replace(",", ""))) for value, text in axis.ticks()]
        assert len(ticks) > 1, values
        assert all(abs(axis.place(value) - axis.place(said)) < 10 for value, said in ticks), values
        places = [axis.place(said) for _, said in ticks]
        assert all(lower - upper > 90 for lower, upper in itertools.pairwise(places)), values
        places = [axis.place(value) for value in sorted(values)]
        assert places == sorted(places, reverse=True)
        assert -0.5 < places[-1] <= places[0] < 1000.5


@pytest.mark.parametrize("seed", SEEDS)
def test_a_step_of_the_rate_is_upright_at_its_step_and_the_line_reaches_the_end(seed):
    rng = random.Random(seed)
    count = [50, 3000, 200_000][seed % 3]
    drop, after = rng.randrange(2, count), rng.choice([0.01, 0.3])
    steps = sorted({1, drop, *range(64, count, 64)})
    line = path(drawn(curve_of([0.1 if step < drop else after for step in steps], "lr", steps), count), "line")
    [(left, right)] = [(one, other) for one, other in itertools.pairwise(line) if one[1] != other[1]]
    assert (left[0], right[0], line[-1][0]) == (round(1000 * drop / count), left[0], 1000)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_jump_of_the_loss_is_no_ramp(seed):
    rng, values = falling(seed)
    jump = rng.randrange(9, len(values) - 9)
    points = lines.thinned(curve_of([5.0] * jump + [1.0] * (len(values) - jump)).points)
    for point, level in zip(points, lines.levels(points), strict=True):
        assert point.first <= jump < point.last or level == (5 if point.last <= jump else 1)


def test_every_point_of_every_curve_can_be_pointed_at_in_its_own_place():
    rng, values = falling(3)
    steps = sorted(rng.sample(range(1, 5001), 60))
    curves = curve_of(values), curve_of([step / 4096 for step in steps], "val_loss", steps)
    html = chart.charts(Status("run", step=5000, curves=curves)).live
    widths, texts = zip(*re.findall(r'flex:(\d+)[^>]*data-says="(.*?)"', html, re.S), strict=True)
    ends = list(itertools.accumulate(map(int, widths)))
    for step in steps:
        text = next(text for text, end in zip(texts, ends, strict=True) if end / ends[-1] >= step / 5000)
        assert f"val_loss {step / 4096:.4g} at step {step:,}" in text
    assert all(f"steps {p.first:,} to {p.last:,}" in html for p in lines.thinned(curves[0].points))


@pytest.mark.parametrize(
    "values",
    [[0.0], [5.0] * 9, [math.inf] * 9, [-1e308, 1e308] * 400, [1e-320, 0.0] * 5, [1e-9, 1e9] * 5, [1e308] * 900],
    ids=range(7),
)
@pytest.mark.parametrize("name", ["loss", "lr", "a<\x00&b"])
def test_any_values_can_be_drawn_also_as_an_image(values, name):
    if name == "lr" and len(set(values)) == 1:
        values = [*values, 1.0, 2.0]  # a constant rate is shown as a number
    html, image = drawn(curve_of(values, name)).split("base64,")
    assert "nan" not in html.lower()
    assert ElementTree.fromstring(base64.b64decode(image.partition('"')[0])).tag.endswith("svg")


def test_epoch_marks_stay_few_round_and_true():
    epochs = EpochMarks()
    for number in range(1, 12_346):
        epochs.add(number, 7 * number)
        epochs.add(1, 7 * number)  # the loop round them
        assert len(epochs.marks) < 60
    assert epochs.marks == tuple((number, 7 * number) for number in range(500, 12_346, 500))


def test_an_older_checkpoints_curve_goes_on_and_names_no_step_that_it_does_not_know():
    series = Series([[1, 4, 1.0, 9.0, 12.0, 4], [5, 5, 2.0, 2.0, 2.0, 1]], width=4)
    series.complete()
    series.add(6, 3.0)
    html = drawn(series.curve("loss"))
    assert ('min 1, max 9"' in html, "min 2 at 5, max 3 at 6" in html) == (True, True)


@pytest.mark.parametrize(("unit", "count"), [(1, 1), (100, 2)])
def test_a_fraction_does_not_share_a_chart_with_a_percentage(unit, count):
    curves = curve_of([0.5 * unit, 0.9 * unit], "train_acc"), curve_of([0.4, 0.8], "val_acc")
    assert chart.charts(Status("run", curves=curves)).lasting.count("base64,") == count
