"""One adapter for each framework. It is imported only if the user imported the framework, and acts only in a run."""
