"""The types of a checkpoint's table of nodes. Each key is written and read by its kind's codec.

A scalar stands for itself and `[n]` for node n, so aliases and cycles survive in JSON. A key that is not declared here
is dropped when a checkpoint is read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

from ..settings import Scalar, Setting

Saved = Scalar | list[int]
SavedStates = dict[str, Saved]  # the state of each random generator, by its name
ModuleTable = Literal["_parameters", "_buffers", "_modules"]
MODULE_TABLES: tuple[ModuleTable, ...] = ("_parameters", "_buffers", "_modules")


class Column(TypedDict, total=False):
    """Many items in a packed form: see `packing`."""

    numbers: int
    dtype: str
    values: list[Scalar]
    parts: list[Column]
    choice: int
    members: int
    run: tuple[int, int]


class SavedPosition(TypedDict):
    """How far an iterator had got: see `_data/iterator_tracking.py`."""

    count: int
    first: int | None
    last: int | None
    records: list[tuple[int, SavedStates, tuple[int, ...] | None]]
    lossy: NotRequired[bool]
    bookmarks: NotRequired[Saved]
    source: NotRequired[Saved]
    opened: NotRequired[SavedStates]


_WithClass = TypedDict("_WithClass", {"class": Saved}, total=False)


class Node(_WithClass, total=False):
    """One saved object. `REQUIRED` has the keys that each kind cannot do without."""

    kind: str
    origin: str
    cls: str
    unchanged: bool
    unsaved: bool
    # Inputs
    sum: int | None
    digest: int  # in format 1
    order: Saved
    # Values, tensors, arrays and tables
    tag: str
    data: Any
    tensor: int
    device: str
    first_device: str  # of weights that the run has moved
    layout: str
    same_shape: bool
    graph: bool
    parameter: bool
    requires_grad: bool
    grad: Saved
    shape: list[int]
    dtype: str
    fortran: bool
    mapped: bool
    view: tuple[Saved, int, list[int]]
    mask: Saved
    record: str
    parts: Saved
    # Containers
    items: list[Saved]
    pairs: list[tuple[Saved, Saved]]
    maxlen: int | None
    first_length: int
    names: Sequence[str] | None
    factory: Saved
    extras: dict[str, Saved]
    set_table: list[int]  # where its slots are in the bytes; then the rest of its `set_order.Layout`
    packed: str
    column: Column
    columns: list[Column]
    # Packed groups and their members
    first: int
    count: int
    of: str
    values: list[Scalar]
    keys: Sequence[str | int]
    lengths: int
    number: int
    # Attributes, and what the run has done to them
    fields: dict[str, Saved]
    was: dict[str, Setting]
    cleared: list[str]
    gone: list[str]
    new: list[str]
    hooks: int
    first_hooks: int
    hook_slots: list[tuple[str, int, list[str]]]
    # Modules and other objects
    _parameters: list[str]
    _buffers: list[str]
    _modules: list[str]
    volatile: list[str]
    extra: Saved
    state: Saved
    native: Saved
    handle: int
    target: Saved
    # Code
    name: str
    code: int
    cells: dict[str, int]
    closure: tuple[str | None, str, int]
    defaults: Saved
    # Iterators
    draws: SavedPosition
    at: object
    over: int
    frame: dict[str, Saved]
    inner: list[Saved]
    # Files
    held: Saved
    position: int
    path: str
    size: int
    written: Saved
    sample: int


REQUIRED: dict[str, tuple[str, ...]] = {
    "tensor": ("tensor",),
    "value": ("tag",),
    "array": ("shape", "dtype"),
    "group": ("first", "count", "of"),
    "member": ("number",),
    "code": ("name", "fields"),
    **dict.fromkeys(("table", "sequence", "mapping", "random"), ("cls",)),
    **dict.fromkeys(("module", "protocol", "instance", "iterator"), ("cls", "fields")),
    **dict.fromkeys(("input", "file", "ignored", "opaque"), ()),
}
