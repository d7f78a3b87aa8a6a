"""The record that a run keeps of itself, and what can be told from it. Private, and free of torch."""
