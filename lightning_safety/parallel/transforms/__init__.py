"""Changing a module as its plan says. ``block`` puts the transforms in order."""
