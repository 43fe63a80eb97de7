"""What a run needs of the kernel: signals, messages, output and tracebacks."""
