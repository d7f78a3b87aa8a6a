"""Saving, resuming, loading and exporting sharded weights. Private."""
