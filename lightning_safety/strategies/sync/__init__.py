"""Checks that the ranks' Trainers log, step and stop alike."""
