"""A run in child processes, for `--isolate` and `--nproc`."""
