"""What several ranks need to act as one run."""
