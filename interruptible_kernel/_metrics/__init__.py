"""The numbers that a run records and shows: losses, progress and speed."""
