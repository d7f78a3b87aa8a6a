"""The callbacks and loggers that Lightning ships: each is made to work on shards, or is refused."""
