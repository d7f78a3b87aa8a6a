"""Finding the evidence of a failure in a log."""
