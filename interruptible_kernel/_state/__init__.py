"""Turns live objects into plain data and back. Knows nothing of loops or files."""
