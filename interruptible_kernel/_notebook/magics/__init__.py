"""`%%train` and `%train`."""
