"""Stacked experts, of which each rank holds some: under expert parallelism, or else under tensor parallelism."""
