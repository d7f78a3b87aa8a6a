"""``lightning-safety plan``: the memory that a job will need, from a step on tensors without data."""
