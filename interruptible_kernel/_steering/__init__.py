"""The decisions made during a run: new settings, the best checkpoint, and whether it has diverged."""
