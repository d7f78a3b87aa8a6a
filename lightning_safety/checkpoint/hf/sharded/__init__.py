"""Getting the model out of a running job: saving and merging it while it is sharded."""
