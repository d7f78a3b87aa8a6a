"""What can be known before a job starts: whether its layout is exact, and whether it fits. Private."""
