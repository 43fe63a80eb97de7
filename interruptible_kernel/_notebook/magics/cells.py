"""Turns the text under `%%train` into Python, as IPython would for a plain cell."""

from __future__ import annotations

import ast

from IPython.core.interactiveshell import InteractiveShell

from ..._control.cell import Cell
from ..._errors import BadInput


def prepare(shell: InteractiveShell, line: str, text: str) -> Cell:
    # IPython drops leading blank lines. They go back in, with one for `%%train`, to keep the editor's line numbers.
    blank = 1 + text[: len(text) - len(text.lstrip())].count("\n")
    if text.lstrip().startswith("%%"):
        raise BadInput(
            f"`{text.split()[0]}` cannot stand under `%%train`. Put it on the first line, with `%%train` under it."
        )
    source = "\n" * blank + shell.transform_cell(text)
    number = shell.displayhook.prompt_count  # some versions raise `execution_count` before a cell runs, some after
    filename = shell.compile.cache(source, number, raw_code=f"%%train {line}\n{text}\n")
    flags = shell.compile.flags & ~ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        tree = shell.transform_ast(compile(source, filename, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True))
        compile(tree, filename, "exec", flags, dont_inherit=True)
    except SyntaxError as error:
        shown = (error.text or source.splitlines()[(error.lineno or 1) - 1]).rstrip()
        pointer = " " * ((error.offset or 1) - 1) + "^"
        message = f"{type(error).__name__} on line {error.lineno}: {error.msg}. Nothing was run."
        raise BadInput(f"{message}\n    {shown}\n    {pointer}") from None
    if not tree.body:
        raise BadInput("There is no code under `%%train`. Put your training loop in the same cell, below it.")
    last = tree.body[-1]
    after = source.splitlines()[(last.end_lineno or 1) - 1].encode()[last.end_col_offset :]
    shows_value = not after.lstrip().startswith(b";") and shell.ast_node_interactivity != "none"
    return Cell(tree, filename, flags, shows_value)
