"""Gives an open loop over a `range`, or over a tqdm bar of one, another length."""

from __future__ import annotations

from typing import Any

from ..._data.iterables import fixed_parts
from ..._state.objects.looking import own_attributes
from ..frames import Loop

_RANGE_ITERATOR = type(iter(range(0)))


def note_source(loop: Loop, source: object) -> None:
    is_a_bar = type(source).__module__.partition(".")[0] == "tqdm"
    span = own_attributes(source).get("iterable") if is_a_bar else source
    if type(span) is range and loop.total is not None:
        loop.span, loop.bar = span, source if is_a_bar else None


def resize(loop: Loop, length: int) -> None:
    """A pass that has begun is completed, whatever the length."""
    span, draws = loop.span, loop.draws
    assert span is not None
    assert draws
    loop.span = range(span.start, span.start + length * span.step, span.step)
    loop.total = max(length, loop.passes)
    rest = range(span.start, span.start + loop.total * span.step, span.step)[draws.count :]
    iterator = iter(rest) if loop.bar is None else _go_on(loop.bar, draws.get(), rest, draws.count)
    draws.get = lambda: iterator


def _go_on(bar: Any, iterator: Any, rest: range, done: int) -> Any:
    """The bar's iterator has to run out, since one that is dropped shows the bar as failed. That must not close it."""
    if done:
        bar.close = bar.update = lambda *_: None
        for part in fixed_parts(iterator) or ():
            if type(part) is _RANGE_ITERATOR:
                part.__setstate__(2**31 - 1)  # type: ignore[attr-defined]
        for _ in iterator:
            pass
        del bar.close, bar.update
    bar.iterable = rest
    bar.reset(total=done + len(rest))
    if not bar.disable:
        bar.n = bar.last_print_n = bar.initial = done
        bar.refresh()
    return iter(bar)
