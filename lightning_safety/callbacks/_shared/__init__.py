"""What the callbacks share. Private."""
