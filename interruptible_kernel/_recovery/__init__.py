"""Keeps the training whole when the code round it raises."""
