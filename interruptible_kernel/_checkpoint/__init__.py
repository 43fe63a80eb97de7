"""What a checkpoint holds, and how it is captured, written and read."""
