"""FSDP2 and DTensor."""
