"""Deciding how a module is split. Nothing here changes it."""
