"""What instrumented code calls, as `_source/rewrite.py` shows. All of it runs in the training thread."""
