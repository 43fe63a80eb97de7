"""The place of an `IterableDataset`, through its own `state_dict()` or that of its iterator.

Such a state is often incomplete: Hugging Face's leaves out the shuffle buffer, and a user's may leave out a variable of
the generator. So it is only used where the batches after it, and those variables, come out as they first did.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..._owner import is_user_file
from ..._state import iterator_insides
from ..._state.checksum import checksum
from ..._state.objects import kinds, members
from ..._state.objects.kinds import Kind
from .plain import Unknown

_ABSENT: Any = object()


class Stream:
    """Of one fetcher, which holds the dataset and its iterator."""

    def __init__(self, fetcher: Any) -> None:
        self._fetcher, self._dataset = fetcher, fetcher.dataset
        self._left_over: list[tuple[object, str, object, object]] = []  # owner, name, value, earlier value

    @property
    def has_a_place(self) -> bool:
        """A dataset that is its own iterator has it in its attributes."""
        iterator = self._fetcher.dataset_iter
        return has_state_dict(self._dataset) or has_state_dict(iterator) or iterator is self._dataset

    def place(self) -> list[object]:
        if self._fetcher.ended:
            raise Unknown("a stream that has ended")
        owners = self._dataset, self._fetcher.dataset_iter
        return [one.state_dict() if has_state_dict(one) else None for one in owners]

    def go_to(self, place: list[object], streams: list[object]) -> None:
        """`streams` are the dataset and those inside it. Call `tidy` after the first batch."""
        earlier = [members.attributes(one) for one in streams]
        if has_state_dict(self._dataset):
            self._dataset.load_state_dict(place[0])
        for owner, before in zip(streams, earlier, strict=True):
            for name, value in members.attributes(owner).items():
                old = before.get(name, _ABSENT)
                if value is old or kinds.kind_of(value) in (Kind.FILE, Kind.ITERATOR):
                    continue
                if old is not _ABSENT and (total := checksum(value)) is not None and total == checksum(old):
                    members.set_attribute(owner, name, old)
                else:
                    self._left_over.append((owner, name, value, old))
        if self._fetcher.dataset_iter is not self._dataset:
            self.start_again()
            if has_state_dict(self._fetcher.dataset_iter):
                self._fetcher.dataset_iter.load_state_dict(place[1])
        self._fetcher.ended = False

    def tidy(self) -> None:
        """`load_state_dict` may note where to start, and the next pass would then start there too."""
        for owner, name, value, old in self._left_over:
            if members.attributes(owner).get(name, _ABSENT) is value:
                members.delete_attribute(owner, name) if old is _ABSENT else members.set_attribute(owner, name, old)
        self._left_over = []

    def start_again(self) -> None:
        self._fetcher.dataset_iter, self._fetcher.ended = iter(self._dataset), False

    def variables(self) -> dict[str, int | None]:
        """Checksums of what the user's generators, or the iterator's attributes, hold now."""
        iterator = self._fetcher.dataset_iter
        if iterator_insides.is_generator(iterator):
            found = dict(_variables(iterator, 0))
        else:
            found = {} if iterator is self._dataset else members.attributes(iterator)
        return {
            name: checksum(value)
            for name, value in found.items()
            if value is not self._dataset and kinds.kind_of(value) is not Kind.ITERATOR
        }


def has_state_dict(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _variables(iterator: Any, depth: int) -> Iterator[tuple[str, object]]:
    if iterator_insides.is_generator(iterator):
        if not is_user_file(iterator.gi_code.co_filename):
            return
        for name, value in iterator_insides.variables(iterator).items():
            yield f"{depth} {iterator.gi_code.co_name} {name}", value
    for one in iterator_insides.inner(iterator) if depth < 8 else ():
        yield from _variables(one, depth + 1)
