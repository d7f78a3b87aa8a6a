"""Frozen weights in the 4 bits of bitsandbytes, packed so that they can be cut and sharded like any parameter."""
