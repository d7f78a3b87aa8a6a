"""Measurements as plain functions. Private, and free of Lightning."""
