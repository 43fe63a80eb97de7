"""What the training thread needs, to mean by a cell what the main thread would."""
