"""What ``Rollback`` and ``GradientHealthMonitor`` need to find the cause of trouble, and to undo it."""
