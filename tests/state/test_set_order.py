"""A set that is given another's layout behaves as that one does, now and after any further changes."""

import random

import pytest

from interruptible_kernel._state.objects import members, set_order

pytestmark = pytest.mark.core
ITEMS = [lambda n: n, lambda n: n * 64 - 1, lambda n: (n % 7, n / 2), str]


def churn(value, rng, item, times):
    seen = []
    for _ in range(times):
        some = [item(rng.randrange(300)) for _ in range(rng.choice([1, 1, 5, 90]))]
        rng.choice([value.update, value.difference_update, lambda new: value.update(set(new))])(some)
        seen += [value.pop() if value and rng.random() < 0.3 else None, list(value)]
    return seen


@pytest.mark.parametrize("item", ITEMS)
def test_a_refilled_set_has_the_same_order_and_the_same_future(item):
    reordered = 0
    for seed in range(150):
        rng, original, copy = random.Random(seed), set(), {"something else"}
        churn(original, rng, item, rng.randrange(12))
        reordered += list(set(iter(original))) != list(original)
        members.refill(copy, list(original), set_order.layout_of(original))
        assert list(copy) == list(original)
        assert all(one in copy for one in original)
        assert churn(copy, random.Random(seed), item, 10) == churn(original, random.Random(seed), item, 10)
    assert reordered > 30


@pytest.mark.parametrize("source", [list, set])
def test_a_frozenset_is_made_again_in_its_order(source):
    for seed in range(100):
        original = frozenset(source(random.Random(seed).sample(range(999), seed)))
        made = set_order.frozen(frozenset, list(original), set_order.layout_of(original))
        assert (list(made), made) == (list(original), original)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda layout: layout._replace(hashes=0),
        lambda layout: layout._replace(slots=layout.slots[:-1]),
        lambda layout: layout._replace(slots=layout.slots.replace(b"\0", b"\2")),
        lambda layout: layout._replace(slots=layout.slots[::-1]),
    ],
)
def test_a_layout_that_is_not_of_these_items_leaves_a_working_set(spoil):
    original, copy = {1, 2, 12}, set()
    members.refill(copy, list(original), spoil(set_order.layout_of(original)))
    assert [n for n in range(20) if n in copy] == [1, 2, 12]
