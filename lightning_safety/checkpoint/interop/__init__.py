"""Our checkpoints for Lightning's other strategies, and theirs for ours."""
