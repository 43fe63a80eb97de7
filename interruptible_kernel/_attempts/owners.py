"""Tells which of a run's attempts belong to a cell.

Several cells may train under one name, and each may be edited. A front end's id for the cell settles it. Without one,
the evidence is the cell's text, what it trains, and what the kernel has run before it. Doubt is reported, not resolved.
"""

from __future__ import annotations

import difflib
import enum
import re
import zlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from .._store.attempts import Attempt
from .._store.manifest import CellFacts

_TOKENS = re.compile(r"\d+\.\d*(?:e-?\d+)?|\d+e-?\d+|\w+|\S")
_ALIKE = 0.5  # the share of its text that an edited cell keeps
_SHARED = 0.5  # and of its lines that an edited set-up does
_TEXT = r"\"[^\"\n]*\"|'[^'\n]*'"


class Match(enum.IntEnum):
    """How sure it is that a cell made some attempts."""

    NO = enum.auto()
    DOUBTFUL = enum.auto()
    EDITED = enum.auto()
    LONGER = enum.auto()
    SAME_TEXT = enum.auto()
    SAME_ID = enum.auto()


@dataclass(frozen=True)
class EarlierRun:
    """The latest run of some cell in this kernel."""

    facts: CellFacts
    has_finished: bool
    is_followed: bool  # a new cell has since given its model another optimizer or other data


@dataclass(frozen=True)
class Evidence:
    """What is known of the cell that is about to run."""

    facts: CellFacts
    digest: str
    is_named: bool
    present: Collection[str] = ()  # the ids and digests of the notebook's other cells
    earlier: dict[str, EarlierRun] = field(default_factory=dict)  # by owner
    lines: Collection[str] | None = None  # the digests of all that the kernel has run, if no file tells the notebook


def owner_of(attempt: Attempt) -> str:
    """An attempt of format 1 has only the digest of its cell."""
    return attempt.about.facts.owner or attempt.about.cell


def candidates(evidence: Evidence, attempts: list[Attempt]) -> tuple[Match, list[str]]:
    """The best match, and the owners that have it."""
    matches = {
        owner: _match(evidence, [one for one in attempts if owner_of(one) == owner])
        for owner in dict.fromkeys(map(owner_of, attempts))
    }
    best = max(matches.values(), default=Match.NO)
    owners = [owner for owner, match in matches.items() if match is best and best is not Match.NO]
    latest = {owner_of(one): one.about.facts for one in attempts}
    for is_likelier in (
        lambda owner: latest[owner].set_up == evidence.facts.set_up,
        lambda owner: owner not in evidence.earlier or not evidence.earlier[owner].has_finished,
    ):
        owners = list(filter(is_likelier, owners)) or owners
    return best, owners


def own(facts: CellFacts, digest: str, attempts: list[Attempt]) -> list[Attempt]:
    """Those that `--resume` may continue, oldest first. Without facts, as outside a notebook, all are."""
    found = [attempt for attempt in attempts if not facts.owner or owner_of(attempt) == facts.owner]
    last = found[-1].about.facts if found else facts
    if not facts.owner or {*facts.ids} & {*last.ids} or _is_longer(last.outline, facts.outline):
        return found
    # An edit that was undone, or two cells so alike that one passed for an edit of the other.
    same = [attempt.number for attempt in found if attempt.about.cell == digest]
    return [attempt for attempt in found if not same or attempt.number <= same[-1]]


def _match(evidence: Evidence, attempts: list[Attempt]) -> Match:
    facts, last = evidence.facts, attempts[-1].about
    ids = {one for attempt in attempts for one in attempt.about.facts.ids}
    if ids & {*facts.ids}:
        return Match.SAME_ID
    earlier = evidence.earlier.get(owner_of(attempts[-1]))
    if not earlier and _is_of_another_notebook(last.facts, evidence):
        return Match.NO
    is_same_text = any(attempt.about.cell == evidence.digest for attempt in attempts)
    is_elsewhere = any(
        one in evidence.present for one in (ids if facts.ids and ids else {last.cell} - {evidence.digest})
    )
    both_resume = facts.resumes and (earlier.facts if earlier else last.facts).resumes
    # A copy of a plain cell, with `--resume` added, is meant to continue it.
    if (is_elsewhere and (both_resume or not facts.resumes)) or (earlier and earlier.is_followed):
        return Match.NO
    if evidence.lines is not None and not earlier and ids and facts.ids and facts.set_up != last.facts.set_up:
        return Match.DOUBTFUL  # another id and another set-up, as in a copy of a notebook that has no file
    if is_same_text:
        return Match.SAME_TEXT
    if _is_longer(last.facts.outline, facts.outline):
        return Match.LONGER
    has_finished_here = bool(earlier and earlier.has_finished)
    is_alike = not last.facts.outline or _likeness(last.facts.outline, facts.outline) >= _ALIKE
    trains_others = _trains_others(last.facts, facts)
    if (is_alike or facts.trains == last.facts.trains) and not trains_others:
        if not (has_finished_here and facts.resumes) or evidence.is_named:
            return Match.EDITED
        return Match.NO if both_resume else Match.DOUBTFUL
    is_in_hand = is_alike or evidence.is_named or earlier is not None
    return Match.DOUBTFUL if is_in_hand and not (has_finished_here or is_elsewhere) else Match.NO


def line_digests(sources: Iterable[str]) -> list[str]:
    """Of the names in each line that sets something up, so an edited number or text leaves it the same."""
    lines = [line.partition("#")[0] for source in sources for line in re.sub(_TEXT, "", source).splitlines()]
    names = [re.findall(r"\b[^\W\d]\w*", line) for line in lines if not re.match(r"\s*([%!]|import |from )", line)]
    return sorted({f"{zlib.crc32(' '.join(line).encode()) >> 8:06x}" for line in names if line})


def _is_of_another_notebook(before: CellFacts, evidence: Evidence) -> bool:
    """Notebooks with no file share a folder, and many have the same training cell. Their set-ups tell them apart."""
    recorded = before.set_up_lines.split()
    return evidence.lines is not None and sum(line in evidence.lines for line in recorded) < _SHARED * len(recorded)


def _trains_others(before: CellFacts, now: CellFacts) -> bool:
    """One model, optimizer or dataset in place of another. To add one, or to drop one, is an ordinary edit."""
    return bool({*before.trains} - {*_tokens(now.outline)} and {*now.trains} - {*_tokens(before.outline)})


def _is_longer(before: Sequence[str], now: Sequence[str]) -> bool:
    """Whether nothing differs but for whole numbers that have grown."""
    old, new = _tokens(before), _tokens(now)
    return len(old) == len(new) > 0 and all(
        first == second or (first.isdecimal() and second.isdecimal() and (len(first), first) < (len(second), second))
        for first, second in zip(old, new, strict=True)
    )


def _likeness(before: Sequence[str], now: Sequence[str]) -> float:
    """Of the shorter, so that added lines do not count against it."""
    old, new = ([word for word in _tokens(outline) if word.isidentifier()] for outline in (before, now))
    blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks) / max(1, min(len(old), len(new)))


def _tokens(outline: Iterable[str]) -> list[str]:
    return [token for row in outline for token in _TOKENS.findall(row)]
