"""One adapter for each framework. It is imported only if the user imported its framework, and patches it only for a run.

An adapter is a module with `VERSIONS`, `views(module)` and `patches(module, start)`: see `protocol`.
"""
