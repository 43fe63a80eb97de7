"""Reads the code cells of a saved notebook."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ..._errors import BadInput


def code_cells(path: Path) -> dict[int, str]:
    """By their number among all cells, from 1."""
    try:
        notebook = json.loads(path.read_bytes())  # which sees to a BOM and to UTF-16
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not a notebook: it is not JSON in UTF-8 ({error}). Give an .ipynb file.") from None
    if isinstance(notebook, dict) and "worksheets" in notebook:
        raise BadInput(f"{path} is in an old notebook format. Open it in Jupyter and save it again.")
    cells = notebook.get("cells") if isinstance(notebook, dict) else None
    if not isinstance(cells, list):
        raise BadInput(f"{path} is not a notebook: it has no list of cells.")
    if (language := _language(notebook.get("metadata"))) and "python" not in language.lower():
        raise BadInput(f"{path} is a notebook in {language}, and only Python can be run.")
    sources = {number: _code(cell, f"Cell {number} of {path}") for number, cell in enumerate(cells, 1)}
    if not any(source.strip() for source in sources.values()):
        raise BadInput(f"{path} has no code.")
    return {number: source for number, source in sources.items() if source.strip()}


def _language(metadata: Any) -> str:
    for group, key in (("kernelspec", "language"), ("language_info", "name")):
        if isinstance(metadata, dict) and isinstance(metadata.get(group), dict) and metadata[group].get(key):
            return str(metadata[group][key])
    return ""


def _code(cell: Any, name: str) -> str:
    kind = cell.get("cell_type") if isinstance(cell, dict) else None
    if kind in ("markdown", "raw"):
        return ""
    if kind != "code":
        raise BadInput(f"{name} is damaged: it is not a code, markdown or raw cell.")
    lines = cell.get("source")
    if not isinstance(lines, str | list) or not all(isinstance(line, str) for line in lines):
        raise BadInput(f"{name} is damaged: its source is not text.")
    return "".join(lines).replace("\r\n", "\n")
