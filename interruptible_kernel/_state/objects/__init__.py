"""What live objects are made of, sort by sort."""
