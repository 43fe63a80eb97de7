"""Which way a figure improves, and which figures are of a validation. Imports no torch."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from .. import _text
from .._errors import BadInput

_DOWN = re.compile(r"\w*loss(es)?|err(ors?)?|r?mse|mae|mape|ppl|perplexity|nll|kl|[wc]er|fid|cost|bpc")
_UP = re.compile(
    r"acc(s|uracy|uracies)?|\w*score|f1|au(ro)?c|m?iou|dice|m?ap|r2|precision|recall|rewards?|returns?|elbo|psnr|ssim"
    r"|bleu|rouge\w?|top\d*"
)
_VALIDATION = re.compile(r"val|valid|validation|eval|dev|test|v(loss|acc)")
_WORDS = re.compile(r"[fFrR]\d|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


@dataclass(frozen=True)
class Goal:
    """A figure to keep the best checkpoint of."""

    metric: str
    goes_down: bool

    def __str__(self) -> str:
        return f"{'min' if self.goes_down else 'max'}:{self.metric}"

    def rank(self, value: float) -> float:
        """Lower is better."""
        return value if self.goes_down else -value


def goal_of(text: str) -> Goal | None:
    """From `min:NAME`, `max:NAME`, or a name that tells by itself."""
    way, _, name = text.partition(":")
    if name and way.lower() in ("min", "max"):
        return Goal(name, way.lower() == "min")
    words = _words(text)
    is_down = any(map(_DOWN.fullmatch, words))
    return Goal(text, is_down) if is_down or any(map(_UP.fullmatch, [*words, "".join(words[-2:])])) else None


def parse_goal(text: str) -> Goal:
    if text.lower() in ("min:", "max:"):
        raise BadInput(f"`--best {text}` needs a name, as in `--best {text}val_loss`.")
    if goal := goal_of(text):
        return goal
    name = _text.clip(text)
    raise BadInput(f"Is `{name}` better when it is low, or high? Write `--best min:{name}` or `--best max:{name}`.")


@functools.lru_cache(maxsize=1024)
def is_validation(name: str) -> bool:
    return any(map(_VALIDATION.fullmatch, _words(name)))


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORDS.findall(name)]
