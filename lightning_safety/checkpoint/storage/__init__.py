"""Checkpoints as files and folders."""
