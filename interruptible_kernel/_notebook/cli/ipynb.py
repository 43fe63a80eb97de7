"""Reads the code cells of a saved notebook."""

from __future__ import annotations

import json
from pathlib import Path

import nbformat

from ..._errors import BadInput


def code_cells(path: Path) -> dict[int, str]:
    """By their number among all cells, from 1."""
    notebook = _read(path)
    spec, info = (notebook.metadata.get(name) or {} for name in ("kernelspec", "language_info"))
    if "python" not in (language := str(spec.get("language") or info.get("name") or "python")).lower():
        raise BadInput(f"{path} is a notebook in {language}, and only Python can be run.")
    sources = {number: _code(cell, f"Cell {number} of {path}") for number, cell in enumerate(notebook.cells, 1)}
    if not any(source.strip() for source in sources.values()):
        raise BadInput(f"{path} has no code.")
    return {number: source for number, source in sources.items() if source.strip()}


def cell_ids(path: Path) -> dict[int, str]:
    """Where the file has none, a cell's number stands in."""
    return {number: str(cell.get("id") or f"number-{number}") for number, cell in enumerate(_read(path).cells, 1)}


def _read(path: Path) -> nbformat.NotebookNode:
    try:
        content = json.loads(path.read_bytes())  # which sees to a BOM and to UTF-16
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not a notebook: it is not JSON in UTF-8 ({error}). Give an .ipynb file.") from None
    if isinstance(content, dict) and "worksheets" in content:
        raise BadInput(f"{path} is in an old notebook format. Open it in Jupyter and save it again.")
    if not (isinstance(content, dict) and isinstance(content.get("cells"), list)):
        raise BadInput(f"{path} is not a notebook: it has no list of cells.")
    try:
        # Scripts that write notebooks often leave out the metadata, which nbformat cannot do without.
        cells = [cell | {"metadata": {}, "outputs": []} for cell in content["cells"]]
        return nbformat.v4.to_notebook_json({"metadata": content.get("metadata") or {}, "cells": cells})  # type: ignore[no-any-return]
    except (TypeError, AttributeError) as error:
        raise BadInput(f"{path} is damaged: one of its cells is malformed ({error}).") from None


def _code(cell: nbformat.NotebookNode, name: str) -> str:
    if cell.get("cell_type") in ("markdown", "raw"):
        return ""
    if cell.get("cell_type") != "code":
        raise BadInput(f"{name} is damaged: it is not a code, markdown or raw cell.")
    if not isinstance(source := cell.get("source"), str):
        raise BadInput(f"{name} is damaged: its source is not text.")
    return source.replace("\r\n", "\n")
