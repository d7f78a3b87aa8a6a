import subprocess
import sys


def test_importing_registers_the_strategy_without_loading_models_or_nemo():
    program = """
import sys, lightning.pytorch
known = set(sys.modules)
import lightning_safety
assert "fsdp2_safe" in lightning.pytorch.strategies.StrategyRegistry
assert "lightning_safety.cli.commands" not in sys.modules
loaded = {name.split(".")[0] for name in set(sys.modules) - known}
assert not loaded & {"transformers", "nemo", "peft", "pytorch_lightning"}
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
