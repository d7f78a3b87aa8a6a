"""Ways in for frameworks that build the Trainer themselves."""
