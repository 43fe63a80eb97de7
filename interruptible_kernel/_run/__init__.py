"""One training run: its thread, its safe points, its checkpoints and the way back in. Needs no kernel."""
