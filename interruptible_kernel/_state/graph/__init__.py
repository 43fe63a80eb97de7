"""The table of nodes that a checkpoint holds: building it, reading it, comparing it and restoring it."""
