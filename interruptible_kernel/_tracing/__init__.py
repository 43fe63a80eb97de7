"""What the running code is seen to do."""
