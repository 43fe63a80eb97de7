"""Numbers, names and paths as messages show them."""

from __future__ import annotations

import math
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from . import _credentials
from ._errors import TrainingError


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.1f} {unit}" if count < 99.95 and unit != "B" else f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def number(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{'-' * (value < 0)}inf"
    if value and not 1e-3 <= abs(value) < 1e6:
        mantissa, exponent = f"{value:.2e}".split("e")
        return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


def names(items: Iterable[str], most: int = 8) -> str:
    quoted = [f"`{item}`" for item in items]
    if len(quoted) > most:
        quoted[most:] = [f"{len(quoted) - most} more"]
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]]))


def bullets(lines: Iterable[str], most: int = 12) -> str:
    unique = list(dict.fromkeys(lines))
    if len(unique) > most:
        unique[most:] = [f"and {len(unique) - most} more"]
    return "".join(f"\n  - {line}" for line in unique)


def clip(text: str, most: int = 70) -> str:
    """What the user typed is echoed through this, so it also takes the password out of a URL."""
    text = _credentials.hide_in_urls(text)
    return text if len(text) <= most else text[: most - 1] + "…"


def path(location: Path) -> str:
    """Relative to the working folder where that is shorter."""
    try:
        return str(location.relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(location)


def argument(text: str) -> str:
    """Quoted as a magic's line needs it, and the system's shell."""
    is_windows = sys.platform == "win32"
    if all(letter.isalnum() or letter in "-_./:" + "\\" * is_windows for letter in text):
        return text
    return f'"{text}"' if is_windows and '"' not in text else shlex.quote(text)


def cause(error: BaseException) -> str:
    if isinstance(error, TrainingError):
        return str(error).rstrip(".")
    return error.strerror if isinstance(error, OSError) and error.strerror else f"{type(error).__name__}: {error}"
