"""What changes during a step."""
