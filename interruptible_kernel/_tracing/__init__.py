"""Follows the running cell: its open functions and loops, its steps, and the statements that built things."""
