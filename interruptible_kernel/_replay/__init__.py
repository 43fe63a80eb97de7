"""The way back into a cell, and what keeps it from doing harm."""
