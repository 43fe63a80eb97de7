"""Reading and changing the settings of optimizers, and naming those that a resume does not use."""
