"""What the tests share: real ranks, tiny models and batches."""
