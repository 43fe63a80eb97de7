"""A run's options, state and requests. Imports no torch, so that loading the extension stays fast."""
