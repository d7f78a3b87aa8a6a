"""What the callbacks write down as a run goes on: its own record over all attempts, and each rank's crash record."""
