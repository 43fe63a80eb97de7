"""Takes medians of contenders in turn, and prints them."""

import statistics

ROUNDS = 3


def in_turn(rounds=ROUNDS, **contenders):
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            times[name].append(measure())
    return {name: statistics.median(values) for name, values in times.items()}


def show(title, times, ours="ours", unit=1e3, name="ms"):
    others = [
        f"{other} {value * unit:,.1f} {name} (ours is {times[ours] / value:.3f} times)"
        for other, value in times.items()
        if other != ours
    ]
    print(f"{title}: {times[ours] * unit:,.1f} {name}", *others, sep="\n    ", flush=True)


def timed(kernel, header, cell, then=""):
    """The seconds that the code under the header takes."""
    kernel.must(f"{header}\nbegan = time.perf_counter()\n{cell}\ntook = time.perf_counter() - began\n{then}")
    return kernel.value("took")
