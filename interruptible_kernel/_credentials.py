"""Keeps credentials out of text that is shown or stored."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

_SECRET_NAME = re.compile(r"secret|token|passw|credential|connection_string|(^|_)key(_id)?$", re.I)
_SHORTEST = 6  # a shorter value is a switch, such as `TOKENIZERS_PARALLELISM=false`
_PATTERNS = (
    re.compile(r"://([^\s/:@'\"]*:[^\s@'\"]+)@"),  # a URL's user and password
    re.compile(r"(?i)[?&\s-](?:sig|signature|credential|(?:access_)?token|secret)=([\w%+/=.-]{12,})"),
    re.compile(r"Bearer ([\w.~+/=-]{12,})"),
)


def hide(text: str, known: Iterable[str] = ()) -> str:
    """Hides those that look like one, those of the environment, and the `known` ones."""
    secrets = {*known, *secrets_in(dict(os.environ))}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***") if len(secret) >= _SHORTEST else text
    return hide_in_urls(text)


def hide_in_urls(text: str) -> str:
    """And in the headers of a request."""
    for pattern in _PATTERNS:
        text = pattern.sub(lambda match: match[0].replace(match[1], "***"), text)
    return text


def secrets_in(settings: object, name: str = "") -> list[str]:
    if isinstance(settings, dict):
        return [found for key, value in settings.items() for found in secrets_in(value, str(key))]
    return [settings] if isinstance(settings, str) and _SECRET_NAME.search(name) else []
