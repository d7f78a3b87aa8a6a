"""The fused loss, and weighting a loss by its tokens."""
