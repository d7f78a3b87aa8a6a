"""Lightning's private names, and what differs between its versions."""
