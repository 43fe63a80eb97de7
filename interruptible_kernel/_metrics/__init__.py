"""The figures that a run records."""
