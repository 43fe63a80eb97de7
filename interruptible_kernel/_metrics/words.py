"""What a name or a label says about a figure: whether it is one, of what, and on which data. Imports no torch."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

_WORDS = (
    r"loss|losses|acc|accs|accuracy|accuracies|err|error|f1|auc|iou|dice|mae|mse|rmse|ppl|perplexity|reward|"
    r"elbo|nll|kl|psnr|bleu"
)
_METRIC = re.compile(rf"(^|[_./ ])({_WORDS})($|[_./ \d]|(?-i:[A-Z]))|loss", re.I)
_NOT_A_METRIC = re.compile(r"best|min_|max_|prev|last_|old_|_fn|func|weight|scale|running|total_|_total|sum|cum", re.I)
has_a_metrics_word = functools.lru_cache(maxsize=1024)(_METRIC.search)

_WORD = re.compile(r"m(?:AP|IoU)|IoU|(?:[A-Z]+(?![a-z])|[A-Z]?[a-z]+)\d*")
_MEASURE = re.compile(
    rf"{_WORDS}|\w+loss|(acc|top|rouge)\d+|errors|cost|rew|rewards|return|score|auroc|precision|recall|miou|map|mape|r2"
    r"|ssim|wer|cer|bpc|fid|kld|bce|lpips|mcc|auprc|mrr|(ndcg|hits)\d*"
)
_SHORT = {"losses": "loss", "errors": "error", "perplexity": "ppl", "rew": "reward", "rewards": "reward"}
_SHORT |= dict.fromkeys(("accuracy", "accuracies", "accs"), "acc")
_NOT_MEASURED = re.compile(
    r"best|min|max|lowest|highest|prev(ious)?|old|fn|weight|scale|threshold|target|coef|time|elapsed|secs?|seconds"
)
_FILLER = re.compile(
    r"average|avg|mean|total|running|sum|epoch|batch|step|iter(ation)?|set|data|cur(rent)?|last|final|overall|all"
    r"|meter|list|dict|hist(ory)?|log|metrics?|stats|results?|values|out|self|the|an?|and|with|of|on|is|for|at|has"
    r"|got|compute|calc(ulate)?|get|estimate|check"
)
_PHASE = re.compile(r"(train|test)(?:ing)?|(val)(?:id|idation|idate)?|(dev)|(eval)(?:uate|uation)?")
_DATA = re.compile(r"(data)?(loader|set)s?|data|dl|ds|iter(ator)?|batches|mask|idx|x|y|inputs?|images|labels|targets?")
_JOINED = re.compile(r"^(train|test|valid|val)((?:data)?(?:loader|set)|data|loss|acc)$")


@functools.lru_cache(maxsize=1024)
def looks_like_a_metric(name: str) -> bool:
    """For a variable, of which nothing else is known."""
    return bool(_METRIC.search(name)) and not _NOT_A_METRIC.search(name)


def split(text: str) -> list[str]:
    words = (word.lower() for word in _WORD.findall(re.sub(r"[@-](?=\d)", "", text)))
    return " ".join(_JOINED.sub(r"\1 \2", word) for word in words).split()


def is_a_measure(word: str) -> bool:
    return bool(_MEASURE.fullmatch(word))


@functools.lru_cache(maxsize=1024)
def measure_of(text: str) -> str:
    """`acc` for `valAccuracy`. Nothing for `best_acc`, or for a name that is no figure's."""
    words = split(text)
    found = [word for word in words if is_a_measure(word)] if not any(map(_NOT_MEASURED.fullmatch, words)) else []
    word = next((one for one in found if one != "score"), "score") if found else ""
    return "loss" if word.endswith("loss") else _SHORT.get(word, word)


def is_an_episodes_length(text: str) -> bool:
    """The score of a task in which the agent has to last, or to be quick."""
    words = {word.removesuffix("s") for word in split(text)}
    return bool(words & {"episode", "ep"} and words & {"duration", "length", "len", "step"})


def is_a_loss(text: str) -> bool:
    return measure_of(text) in ("loss", "err", "cost", "nll")


@functools.lru_cache(maxsize=1024)
def phase_of(text: str) -> str:
    """`train`, `val`, `test`, `dev` or `eval`, if the text has just one of them."""
    return only(match[match.lastindex or 0] for match in map(_PHASE.fullmatch, split(text)) if match)


def phase_of_data(name: str) -> str:
    """`val` for `val_loader`, but nothing for `val_loss` or `train_step`."""
    return phase_of(name) if any(map(_DATA.fullmatch, split(name))) else ""


def only(phases: Iterable[str]) -> str:
    found = set(phases) - {""}
    return found.pop() if len(found) == 1 else ""


@functools.lru_cache(maxsize=1024)
def stem_of(text: str) -> str:
    """The name without its phase and the words that say nothing: `d_loss` for "Average train D loss"."""
    words = [word for word in split(text) if not _FILLER.fullmatch(word) and not _PHASE.fullmatch(word)]
    return "_".join(_SHORT.get(word, word) for word in words)
