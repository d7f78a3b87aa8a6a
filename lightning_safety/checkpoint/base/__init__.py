"""Frozen weights that a checkpoint leaves in the files that the model was loaded from."""
