"""Which modules tensor parallelism splits, and in which way."""
