"""What the machine and the loader are doing, and why they fail. Knows nothing of runs."""
