"""Callbacks that watch a run, under any strategy."""
