"""NeMo's own LoRA layers, described so that ``lightning-safety export`` writes an adapter that PEFT loads."""

from typing import Any


def describe_adapter(module: Any) -> dict[str, Any] | None:
    """The automodel's entry in a checkpoint's ``models.json``, or None if it has no LoRA layers."""
    layers = {name: layer for name, layer in module.model.named_modules() if hasattr(layer, "lora_a")}
    if not layers:
        return None
    first = next(iter(layers.values()))  # one LoRA callback makes them all
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(module.model_name),
        "target_modules": list(layers),
        "r": first.dim,
        "lora_alpha": first.scale * first.dim,
        "lora_dropout": first.dropout.p,
        "inference_mode": True,
    }
    tensors = {
        f"base_model.model.{name}.lora_{half.upper()}.weight": f"model.{name}.lora_{half}.weight"
        for name in layers
        for half in "ab"
    }
    files = {"adapter_config.json": config}
    return {"name": "model", "kind": "adapter", "trained": True, "files": files, "tensors": tensors}
