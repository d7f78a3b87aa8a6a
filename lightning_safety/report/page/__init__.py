"""A run's record as one HTML page."""
