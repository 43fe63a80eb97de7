"""The text of `--set` and `%train set`."""

import pytest

from interruptible_kernel._control.changes import Change, parse_changes
from interruptible_kernel._errors import BadInput


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("lr=1e-4,weight_decay=0", [("", "lr", 1e-4), ("", "weight_decay", 0)]),
        (" lr = .5 , ", [("", "lr", 0.5)]),
        ("betas=(0.9, 0.99),eps=1E-6", [("", "betas", (0.9, 0.99)), ("", "eps", 1e-6)]),
        ("lr=1,gan.opt_d.betas=[0,0.9]", [("", "lr", 1), ("gan.opt_d", "betas", (0.0, 0.9))]),
        ("lr=1,opts['d'].lr=2,opts[0].wd=3", [("", "lr", 1), ("opts[d]", "lr", 2), ("opts[0]", "weight_decay", 3)]),
        ("learning_rate=1_000", [("", "lr", 1000.0)]),
    ],
)
def test_what_is_read_can_be_written_and_read_again(text, expected):
    changes = parse_changes(text)
    assert changes == tuple(Change(*one) for one in expected) == parse_changes(",".join(map(str, changes)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *[(text, "No setting is given") for text in ("", " , ")],
        *[(text, "is not a setting") for text in ("lr", "lr=", "=1", ".lr=1", "opt.=1", "1=1", "lr=0,001", "a b=1")],
        *[(f"lr={text}", "only numbers") for text in ("x", "'1'", "True", "None", "1/3", "()", "(1", "((1))", "1=2")],
        *[(f"lr={text}", "finite, and not negative") for text in ("-1", "nan", "inf", "1e999", "9" * 400, "(1,-1)")],
        ("lr=1,learning_rate=2", "`lr` is given twice"),
        pytest.param("lr=" + "(" * 10**6, "too long", id="huge"),
    ],
)
def test_bad_text_gets_a_short_message(text, message):
    with pytest.raises(BadInput, match=message) as error:
        parse_changes(text)
    assert len(str(error.value)) < 200
