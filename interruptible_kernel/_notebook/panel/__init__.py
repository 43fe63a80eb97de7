"""Shows a run's status, as widgets, HTML or text."""
