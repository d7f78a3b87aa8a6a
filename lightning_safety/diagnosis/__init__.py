"""From logs and crash records to a named cause. Private, and free of torch."""
