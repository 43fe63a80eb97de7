"""Puts the hooks together, and compiles a cell with them."""

from __future__ import annotations

from types import CodeType

from .._control.cell import Cell, Host
from .._source.blocks import compile_to_fit
from .._source.rewrite import Rewriter, Taps
from .hooks.calls import CallHooks
from .hooks.comprehensions import ComprehensionHooks
from .hooks.loops import LoopHooks
from .hooks.plain import PlainHooks
from .hooks.statements import StatementHooks
from .trace import Trace


class Tracer:
    """The groups of hooks that write one trace."""

    def __init__(self, trace: Trace, host: Host, taps: Taps, *, has_peers: bool) -> None:
        self.trace, self.taps = trace, taps
        self.loops = LoopHooks(trace)
        self.statements = StatementHooks(trace, self.loops)
        self.comprehensions = ComprehensionHooks(trace, self.loops)
        self.calls = CallHooks(trace, self.loops, self, host, has_peers=has_peers)
        self.plain = PlainHooks(trace, self.loops, self.calls)

    def compile(self, cell: Cell) -> CodeType:
        def compile_within(most_blocks: int | None) -> CodeType:
            rewriter = Rewriter(self.trace.frame.scope, self, most_blocks)
            return rewriter.link(compile(rewriter.cell(), cell.filename, "exec", cell.flags, dont_inherit=True))

        return compile_to_fit(compile_within)

    def release(self) -> None:
        self.statements.before_statement = None
        for part in (self.trace, self.comprehensions, self.calls, self.plain):
            part.release()
