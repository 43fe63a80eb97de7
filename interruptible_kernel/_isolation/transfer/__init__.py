"""What crosses between the notebook and a training process, and how."""
