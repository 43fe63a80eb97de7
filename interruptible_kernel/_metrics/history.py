"""A run's metrics: all of them in a CSV file, and a summary of fixed size for the charts.

The training thread appends to a queue, and the monitor empties it. Numbers on a GPU hold the queue up until the
training thread has fetched them, which it does a few times a second, and without waiting for the device.
"""

from __future__ import annotations

import collections
import csv
import functools
import itertools
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from .. import _log
from .._control.status import Curve, Point
from .._control.threads import new_lock
from .._store import mounts
from .redundant import RedundantCurves, RedundantRecord
from .repeated_steps import RepeatedSteps
from .sent_curves import SentCurves, SentName, SentRecord

if TYPE_CHECKING:
    from .fetching import Fetch, Row

MOST_POINTS = 240
MOST_CURVES = 24
_MOST_EPOCHS = 60
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "'")
_HEADER = "step,metric,value\n"


class Series(Struct):
    """Buckets with the fields of a `Point`, but the sum in place of the mean. When they run out, neighbours merge."""

    buckets: list[list[int | float]] = msgspec.field(default_factory=list)
    width: int = 1
    last: float = math.nan
    not_finite: list[int] = msgspec.field(default_factory=list)

    def add(self, step: int, value: float) -> None:
        self.last, buckets = value, self.buckets
        if not math.isfinite(value):
            if not self.not_finite or (len(self.not_finite) < 20 and step > 1.1 * self.not_finite[-1]):
                self.not_finite.append(step)
        elif buckets and (bucket := buckets[-1])[5] < self.width:
            bucket[1], bucket[8] = step, value
            bucket[4] += value
            bucket[5] += 1
            if value < bucket[2]:
                bucket[2], bucket[6] = value, step
            elif value > bucket[3]:
                bucket[3], bucket[7] = value, step
        else:
            if len(buckets) == MOST_POINTS:
                buckets[:] = map(_merged, buckets[::2], buckets[1::2])
                self.width *= 2
            buckets.append([step, step, value, value, value, 1, step, step, value])

    def complete(self) -> None:
        """An older checkpoint's buckets end with the count."""
        for bucket in self.buckets:
            if len(bucket) == 6:
                step = bucket[1] if bucket[0] == bucket[1] else -1
                bucket += [step, step, _mean(bucket)]

    def curve(self, name: str) -> Curve:
        points = tuple([Point._make((*b[:4], _mean(b), *b[5:])) for b in self.buckets])
        count = sum(point.size for point in points)
        is_dense = count > 3 and 4 * count > points[-1].last - points[0].first
        return Curve(name, points, self.last, tuple(self.not_finite), is_dense)


def _merged(a: list[float], b: list[float]) -> list[float]:
    lower, higher = b if b[2] < a[2] else a, b if b[3] > a[3] else a
    return [a[0], b[1], lower[2], higher[3], a[4] + b[4], a[5] + b[5], lower[6], higher[7], b[8]]


def _mean(bucket: list[float]) -> float:
    mean = bucket[4] / bucket[5]
    return mean if bucket[2] <= mean <= bucket[3] else bucket[2] / 2 + bucket[3] / 2  # the sum may have overflowed


class EpochMarks(Struct):
    """Where epochs have ended. When the marks run out, only every 5th is kept, then every 10th, 50th and so on."""

    marks: tuple[tuple[int, int], ...] = ()  # the epoch's number, and its last step
    count: int = 0
    stride: int = 1
    step: int = 0  # at which the latest ended

    def add(self, number: int, step: int) -> None:
        """A pass that has not trained is none, and neither is that of a loop round the epochs."""
        if step > self.step:
            self.step, self.count = step, self.count + 1
            if not self.count % self.stride:
                self.marks += ((number, step),)
                if len(self.marks) == _MOST_EPOCHS:
                    factor = 5 if str(self.stride)[0] == "1" else 2
                    self.marks, self.stride = self.marks[factor - 1 :: factor], self.stride * factor


class MetricsRecord(Struct):
    """What a checkpoint keeps of the history."""

    series: dict[str, Series]
    length: int = msgspec.field(name="bytes")  # of the CSV file
    saved: list[int]
    resumed: list[int]
    sent: SentRecord = msgspec.field(default_factory=SentRecord)
    redundant: RedundantRecord = msgspec.field(default_factory=RedundantRecord)
    epochs: EpochMarks = msgspec.field(default_factory=EpochMarks)


class MetricHistory:
    """Any thread may append to `queue`. One lock guards all the rest."""

    def __init__(self) -> None:
        self.queue: collections.deque[tuple[int, str, object]] = collections.deque()
        self.saved_at: list[int] = []
        self.resumed_at: list[int] = []
        self.epochs = EpochMarks()  # only the training thread adds to them
        self.on_loss: Callable[[int, str, float], None] | None = None
        self.repeats: RepeatedSteps | None = None
        self._series: dict[str, Series] = {}
        self._sent = SentCurves()
        self.redundant = RedundantCurves()
        self._cells: dict[str, str] = {}
        self._curves: tuple[Curve, ...] | None = ()
        self.lock = new_lock()
        self._path: Path | None = None
        self._length = 0
        self._unwritten: list[str] = []
        self._keeps_rows = True
        self._pause = self._written_at = 0.0
        self.fetcher = threading.current_thread()  # the only one that may touch a device
        self.is_held_up = False  # by numbers on a device
        self._fetch: Fetch | None = None
        self._arrived: list[Row] = []

    def write_to(self, path: Path, earlier: Path | None = None) -> None:
        """Start the file, or go on with the rows of `earlier` that the checkpoint knew of."""
        with self.lock:
            earlier = earlier or self._path
            is_usable = earlier is not None and earlier.is_file() and 0 < self._length <= earlier.stat().st_size
            if is_usable and earlier and earlier != path:
                with open(earlier, "rb") as source, open(path, "wb") as copy:
                    copy.writelines(iter(lambda: source.read(2**20), b""))
            self._length = self._length if is_usable else 0
            # On Windows, Excel locks what it shows. The rows wait, and the first write cuts the file.
            with _log.ignoring(PermissionError, "cutting back the metrics"), open(path, "ab") as file:
                file.truncate(self._length)
            self._path, self._pause = path, mounts.pause_between_writes(path)
            if not is_usable:
                means = [
                    (int(b[1]), name, b[4] / b[5]) for name, series in self._series.items() for b in series.buckets
                ]
                self._unwritten = [_HEADER, *(f"{step},{_cell(name)},{mean!r}\n" for step, name, mean in sorted(means))]
            self.flush()

    def mend(self) -> None:
        """If the file has been deleted, start it again from what the charts hold."""
        with self.lock:
            if self._path and not self._path.exists():
                self.write_to(self._path)

    def read_from(self, path: Path) -> None:
        """For a finished run, which adds no rows."""
        self._path = path

    def keep_no_rows(self) -> None:
        """For a rank other than the first."""
        self._keeps_rows = False

    def rows(self) -> tuple[Path | None, str]:
        """The file, and what is not in it. For `read_table` in another process."""
        with self.lock:
            return self._path, "".join(self._unwritten)

    def fetch(self, *, waits: bool = False) -> list[Row]:
        """Only for the fetcher. Return the rows that have arrived, which the next `drain` takes in."""
        if not self.lock.acquire(blocking=waits):
            return []
        try:
            rows = self._collect(waits)
            if self._fetch is None and any(type(row[2]) is not float for row in list(self.queue)):
                self._start_fetching()
                rows += self._collect(waits)
            self.is_held_up = self._fetch is not None
            return rows
        finally:
            self.lock.release()

    def drain(self, *, waits: bool = True, is_last: bool = False) -> None:
        """In the fetcher's thread it `waits` for all. In another it stops at the first number that is on a device."""
        with self.lock:
            if waits and threading.current_thread() is self.fetcher:
                self.fetch(waits=True)
            rows, self._arrived, queue = self._arrived, [], self.queue
            for _ in range(0 if self._fetch else len(queue)):
                if type(queue[0][2]) is not float:
                    self.is_held_up = True
                    break
                rows.append(queue.popleft())  # type: ignore[arg-type]
            rows = self._take_in(rows) + (self._add_sent(self._sent.take(math.inf)) if is_last else [])
            if rows:
                self._curves = None
            if rows and self._keeps_rows:
                self._unwritten.append(
                    "".join([f"{step},{self._cells[name]},{value!r}\n" for step, name, value in rows])
                )
            if time.monotonic() - self._written_at >= self._pause:
                self._write()

    def flush(self) -> None:
        """On a mounted drive, `drain` writes only now and then."""
        with self.lock:
            self.drain()
            self._write()

    def curves(self) -> tuple[Curve, ...]:
        with self.lock:
            if self._curves is None:
                self._curves = tuple(self._series[n].curve(n) for n in self.redundant.shown(self._series)[:MOST_CURVES])
            return self._curves

    def curve(self, name: str) -> Curve | None:
        with self.lock:
            return self._series[name].curve(name) if name in self._series else None

    def table(self) -> dict[str, list[float]]:
        self.drain()
        with self.lock:
            return read_table(*self.rows())

    def mark_saved(self, step: int) -> None:
        with self.lock:
            self.saved_at = [*self.saved_at[:: 1 + (len(self.saved_at) >= 40)], step]

    def record(self) -> MetricsRecord:
        self.flush()
        with self.lock:
            series = {
                name: Series([list(bucket) for bucket in one.buckets], one.width, one.last, list(one.not_finite))
                for name, one in self._series.items()
            }
            marks, epochs = (list(self.saved_at), self.resumed_at[-40:]), msgspec.structs.replace(self.epochs)
            return MetricsRecord(series, self._length, *marks, self._sent.record(), self.redundant.record(), epochs)

    def adopt(self, record: MetricsRecord, step: int) -> None:
        with self.lock:
            self._cells |= {name: _cell(name) for name in record.series}
            for series in record.series.values():
                series.complete()
            self._series |= record.series
            self.epochs = record.epochs
            self._sent = SentCurves(record.sent)
            self.redundant.adopt(record.redundant, {name: one.last for name, one in record.series.items()})
            for name in record.series.keys() - record.sent.own.keys() - {*record.sent.labels.values()}:
                self._sent.see(name, record.series[name].last)
            self._length, self._curves = record.length, None
            self.saved_at, self.resumed_at = [*record.saved, step], [*record.resumed, step]

    def _take_in(self, rows: list[Row]) -> list[Row]:
        """Return those that are charted now."""
        charted: list[Row] = []
        for row in rows:
            step, name, value = row
            if self._sent.waiting:
                charted += self._add_sent(self._sent.take(step))
            if type(name) is SentName:
                charted += self._add_sent(self._sent.add(step, name, value))
                continue
            series = self._series.get(name) or self._start(name)
            if self.on_loss and _is_a_loss(name):
                self.on_loss(step, name, value)
            series.add(step, value)
            self._sent.see(name, value)
            self.redundant.see(step, name, value)
            if self.repeats:
                self.repeats.see(step, name, value)
            charted.append(row)
        return charted

    def _add_sent(self, rows: list[Row]) -> list[Row]:
        for step, name, value in rows:
            (self._series.get(name) or self._start(name)).add(step, value)
            self.redundant.count(name, value)
            if self.repeats:
                self.repeats.see(step, name, value)
        return rows

    def _start_fetching(self) -> None:
        from . import fetching  # which imports torch

        if not fetching.is_held_up(self.queue[0]):
            with _log.ignoring(RuntimeError, "fetching metrics from a device, whose failure the run reports"):
                self._fetch = fetching.Fetch([self.queue.popleft() for _ in range(len(self.queue))])

    def _collect(self, waits: bool) -> list[Row]:
        fetch, self._fetch, rows = self._fetch, None, []
        with _log.ignoring(RuntimeError, "fetching metrics from a device, whose failure the run reports"):
            if fetch and (waits or fetch.has_arrived()):
                rows = fetch.rows()
            else:
                self._fetch = fetch
        self._arrived += rows
        return rows

    def _start(self, name: str) -> Series:
        self._cells[name] = _cell(name)
        return self._series.setdefault(name, Series())

    def _write(self) -> None:
        if self._path and self._unwritten:
            self._written_at = time.monotonic()
            # On a full disk the rows wait; the failed checkpoint is what tells the user.
            with _log.ignoring(OSError, "writing metrics"), open(self._path, "r+b", buffering=0) as file:
                data = "".join(self._unwritten).encode(errors="replace")
                file.seek(self._length)
                if file.write(data) == len(data):
                    self._length, self._unwritten = self._length + len(data), []
                file.truncate(self._length)


def read_rows(path: Path | None, more: str = "") -> Iterator[tuple[int, str, float]]:
    text = path.read_bytes().decode("utf-8-sig", errors="replace") if path and path.is_file() else ""
    text = text[: text.rfind("\n") + 1]  # another process may be writing the last row
    for row in csv.reader((text + more).splitlines(keepends=True)):
        try:
            yield int(row[0]), row[1].removeprefix("'"), float(row[2])
        except (ValueError, IndexError):
            continue  # the header, or what a crash has left


def read_table(path: Path | None, more: str = "") -> dict[str, list[float]]:
    """A column for each metric and a row for each step that has any, with NaN in the gaps."""
    rows: dict[int, dict[str, float]] = {}
    names: dict[str, None] = {}
    for step, name, value in read_rows(path, more):
        rows.setdefault(step, {})[name] = value
        names[name] = None
    steps = sorted(rows)
    columns = {name + "_" * (name == "step"): [rows[step].get(name, math.nan) for step in steps] for name in names}
    if "lr" in columns:
        columns["lr"] = list(itertools.accumulate(columns["lr"], _unless_missing))
    return {"step": list(steps), **columns}


@functools.lru_cache(maxsize=1024)
def _is_a_loss(name: str) -> bool:
    return "loss" in name.lower() and not re.search("scale|weight|best|min_", name, re.I)


def _unless_missing(last: float, value: float) -> float:
    return last if math.isnan(value) else value


def _cell(name: str) -> str:
    """A spreadsheet would run a name such as `=1+1`."""
    text = f"'{name}" if name.startswith(_FORMULA) else name
    return '"' + text.replace('"', '""') + '"' if not text.isprintable() or any(c in text for c in '",;') else text
