"""The life of a run in this process: start, resume, safe points, pause and end. Needs no kernel."""
