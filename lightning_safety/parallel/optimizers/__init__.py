"""Optimizers on sharded weights: which are exact, and what some of them need for that."""
