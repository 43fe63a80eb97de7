"""One adapter for each framework. It is imported only if the user imported the framework, and acts only in a run.

An adapter is a module with `NEEDS`, `views(module)` and `patches(module)`: see `protocol`.
"""
