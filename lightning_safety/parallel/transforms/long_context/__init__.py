"""What the longest rows need: block inputs on the host, the MLP in tiles, and a sequence that is never whole."""
