"""The random state, and how far each iterator and loader has got."""
