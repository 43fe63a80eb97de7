"""What a loader's workers knew before some of their batches, so that a resume need not load the earlier ones."""
