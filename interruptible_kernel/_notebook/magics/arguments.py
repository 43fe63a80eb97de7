"""Reads the line after `%%train` or `%train`."""

from __future__ import annotations

import difflib
import os
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ... import _text
from ..._errors import BadInput


@dataclass(frozen=True)
class Arguments:
    """A magic's line, split into plain words and flags."""

    words: list[str]
    flags: dict[str, str]


def split(line: str) -> list[str]:
    lexer = shlex.shlex(re.sub(r"(^|\s)#[^'\"]*$", "", line), posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if os.name == "nt":
        lexer.escape = ""
    try:
        return list(lexer)
    except ValueError:
        raise BadInput(f"A quotation mark is not closed in: {_text.clip(line, 200)}") from None


def parse(tokens: list[str], command: str, known: Mapping[str, str], most_words: int = 1) -> Arguments:
    """`known` gives each flag an example of its value, or nothing if it takes none."""
    words, flags, pending = [], {}, list(tokens)
    while pending:
        token = pending.pop(0)
        if not token.startswith(("-", "\N{EM DASH}", "\N{EN DASH}")):
            words.append(token)
            continue
        flag, has_value, value = token.partition("=")
        if flag not in known:
            raise BadInput(f"`{command}` has no option `{_text.clip(flag)}`. {suggestion(flag, known, 'It takes')}")
        if flag in flags:
            raise BadInput(f"`{flag}` is given twice. Keep one.")
        if known[flag] and not has_value and pending and not pending[0].startswith("--"):
            value = pending.pop(0)
        while "," in known[flag] and pending and (value.endswith(",") or pending[0].startswith(",")):
            value += pending.pop(0)
        if known[flag] and not value:
            raise BadInput(f"`{flag}` needs a value, as in `{flag} {known[flag]}`.")
        if has_value and not known[flag]:
            raise BadInput(f"`{flag}` takes no value: write just `{flag}`.")
        flags[flag] = value
    if len(words) > most_words:
        got = _text.names(map(_text.clip, words))
        takes = "one name" if most_words == 1 else "a name and a checkpoint"
        raise BadInput(f"`{command}` takes {takes}, and got {got}. Put quotes round a name or path with spaces.")
    return Arguments(words, flags)


def name_and_settings(line: str) -> tuple[str, str]:
    """Of `%train set [NAME] lr=1e-4`. Settings may have spaces in and between them."""
    words = split(re.sub(r"\s*([=,])\s*", r"\1", line))
    name = words.pop(0) if words[1:] and "=" not in words[0] else ""
    return name, ",".join(words)


def suggestion(given: str, known: Collection[str], otherwise: str) -> str:
    close = difflib.get_close_matches(given.lower(), known, 1, 0.7)
    return f"Did you mean `{close[0]}`?" if close else f"{otherwise} {_text.names(known, 20) or 'none'}."
