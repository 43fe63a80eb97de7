"""A run in other processes: one child, several ranks, or those of torchrun."""
