"""The Lightning strategy and its precision plugin."""

from lightning_safety.strategies.fsdp2_safe import FSDP2SafeStrategy

__all__ = ["FSDP2SafeStrategy"]
