"""Magics, panel, interrupts and output. The only importer of IPython, ipykernel and ipywidgets."""
