"""`--mirror`: a second copy of each run, in a bucket or a mounted folder. Imports no torch."""
