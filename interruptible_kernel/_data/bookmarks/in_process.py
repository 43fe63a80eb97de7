"""Bookmarks of a stream that a loader without workers reads in the run's own process."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import keeper, log
from .keeper import Keeper, Starter
from .log import Route, Routes
from .streams import has_state_dict


class OwnStream:
    """Has the methods of `Workers` for one pass, as if the process were the only worker."""

    def __init__(self, fetcher: object) -> None:
        self.passes, self._folder = 0, log.Folder()
        self._keeper = Keeper(Starter(self._folder.path, False, 4, keeper.PATIENCE, None, None), 0, is_alone=False)
        self._keeper.adopt(fetcher)

    @classmethod
    def of(cls, iterator: object) -> OwnStream | None:
        fetcher: Any = getattr(iterator, "_dataset_fetcher", None)
        is_a_stream = hasattr(fetcher, "dataset_iter") and hasattr(fetcher, "ended")
        return (
            cls(fetcher) if is_a_stream and any(map(has_state_dict, (fetcher.dataset, fetcher.dataset_iter))) else None
        )

    def routes_into_the_pass(self, iterator: Any, margin: int) -> Routes:
        return [log.latest_before(log.read(self._folder, 0), 1, iterator._num_yielded - margin)]

    def skip_ahead(self, iterator: object, routes: Routes, *_: Callable[..., None]) -> bool:
        """A keeper whose bookmark fails makes no more by itself."""
        if len(routes) == 1 and routes[0]:
            self._keeper.skip_ahead(Route.from_bytes(routes[0]))
        return True
