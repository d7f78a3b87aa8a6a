"""What ``RouterMonitor`` is made of."""
