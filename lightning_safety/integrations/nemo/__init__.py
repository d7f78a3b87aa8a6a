"""The strategy and the callbacks for NeMo 2's automodel recipes. Importing this does not import NeMo."""

from lightning_safety.integrations.nemo.recipe import apply
from lightning_safety.integrations.nemo.strategy import AutomodelStrategy

__all__ = ["AutomodelStrategy", "apply"]
