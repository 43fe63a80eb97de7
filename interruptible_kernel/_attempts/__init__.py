"""A run's attempts as a whole: whose they are, how they compare, and which checkpoints stay. Imports no torch."""
