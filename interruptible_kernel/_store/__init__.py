"""Checkpoint files, attempts and locks. Knows nothing of loops."""
