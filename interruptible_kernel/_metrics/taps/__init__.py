"""Reads figures as the code works them out: those that it prints, returns, or keeps in a dict, a list or a meter."""
