"""Finds the loops in the user's code and instruments them. Knows neither torch nor the kernel."""
