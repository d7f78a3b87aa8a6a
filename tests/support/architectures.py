"""Any of transformers' architectures at toy size, trained through the strategy and in one plain process."""

import copy
import inspect
import os
import re
from pathlib import Path

import lightning as L
import torch
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lightning_safety import FSDP2SafeStrategy
from lightning_safety.compat.experts import has_experts_interface
from lightning_safety.compat.transformers.config import is_config
from lightning_safety.parallel.runtime.cache import watch_calls
from lightning_safety.preflight.shrink import shrink
from tests.support import models, ranks

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYOUTS = {
    "dp": {},
    "tp + sp": {"tensor_parallel_size": 2, "sequence_parallel": True},
    "cp": {"context_parallel_size": 2},
}
EXPERT_LAYOUTS = {
    "ep": {"expert_parallel_size": 2},
    "ep + tp + sp": {"expert_parallel_size": 2} | LAYOUTS["tp + sp"],
    "ep + cp": {"expert_parallel_size": 4} | LAYOUTS["cp"],
}
OPTIONS = LAYOUTS | {"padding_free": {"padding_free": True}} | EXPERT_LAYOUTS
DATA_PARALLEL = ("dp", "padding_free", "ep")
LENGTH, TOLERANCE = 15, 1e-3
RATE = 100.0  # for a single step, whose smallest changes must not be lost in rounding the weights
EXPERT_STEPS, EXPERT_RATE = 3, 0.1

# Early onsets and short periods, so that a few layers hold every kind.
PATTERNS = {
    "first_k_dense_replace": 1,
    "num_dense_layers": 1,
    "attn_layer_period": 2,
    "attn_layer_offset": 1,
    "num_kv_shared_layers": 0,
    "moe_layer_end_index": 1,
}
# What a config's defaults leave open or off, and released models set.
INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
INDEXER |= {"indexer_compress_ratio": 4}
SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "got_ocr2": {"vision_config": {"image_size": 64}},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 4},
    "lfm2": {"full_attn_idxs": [1]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 5, "attn_layer_period": 2, "attn_layer_offset": 1, "tie_word_embeddings": False},
}
# In these toys one plain process's own fp32 update is over 1% off its fp64 one, so they are compared in fp64.
AMPLIFY_ROUNDING = {"dory"}
# In these it is off by more than the tolerance after three steps, by 0.16% and 1.2%.
AMPLIFY_IN_THREE_STEPS = {"lara_mini", "qwen3_next"}


# For those that are dense by default.
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
WITH_EXPERTS = {"gemma4": {"text_config": GEMMA_EXPERTS}, "gemma4_text": GEMMA_EXPERTS}


def expert_families():
    """Those whose code uses the experts interface."""
    folder = Path(transformers.__file__).with_name("models")
    sources = {family: (folder / model_type_to_module_name(family)).glob("modeling_*.py") for family in FAMILIES}
    return [f for f, paths in sources.items() if any(b"@use_experts_implementation" in p.read_bytes() for p in paths)]


def ranks_for(layout):
    return 4 if layout in EXPERT_LAYOUTS and layout not in DATA_PARALLEL else 2


def tiny(family, auto=transformers.AutoModelForCausalLM, **settings):
    """The same weights on every call, without dropout. No vector is all ones or all zeros."""
    config = shrink(transformers.AutoConfig.for_model(family, **copy.deepcopy(SETTINGS.get(family, {}) | settings)))
    _cut_down(config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto.from_config(config).float().train()
        for parameter in model.parameters():
            parameter.data += torch.randn_like(parameter) / 10
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


def _cut_down(config):
    settings = vars(config)
    depth = getattr(config, "num_hidden_layers", None)
    per_layer = [name for name, value in settings.items() if isinstance(value, list | tuple) and len(value) == depth]
    types = [settings[name] for name in per_layer if "type" in name]
    kept = max([2, *(kinds.index(kind) + 1 for kinds in types for kind in kinds)])
    for name, value in settings.items():
        if is_config(value):
            _cut_down(value)
        elif name in per_layer:
            settings[name] = value[:kept]
        elif type(value) is float and re.search("drop|jitter|noise", name):
            settings[name] = 0.0
        elif name in PATTERNS and value:
            settings[name] = min(value, PATTERNS[name])
        elif type(value) is int and re.fullmatch(r"(n|num|encoder|decoder)_(\w+_)?(layers?|blocks)|depth", name):
            settings[name] = min(value, kept)


def batches(model):
    """Two micro-batches of two rows, with unequal numbers of labels: one padded, and one packed if the model can."""
    packs = "position_ids" in inspect.signature(model.forward).parameters
    padded = models.rows(1, LENGTH, "right", seed=1) + models.rows(1, LENGTH, "left", seed=2)
    return [padded, models.rows(2, LENGTH, "packed" if packs else "full", seed=3)]


def summed_loss(model, rows):
    """The loss over the rows' labels, and their number."""
    batch = {name: value.to(model.device) for name, value in torch.utils.data.default_collate(rows).items()}
    labels = batch.pop("labels")[:, 1:]
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = batch["input_ids"]
    if "use_cache" in inspect.signature(model.forward).parameters:
        batch["use_cache"] = False
    logits = model(**batch).logits[:, -LENGTH:-1]
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return loss, (labels != -100).sum()


def plain_update(model, steps=1, rate=RATE):
    """Each weight's change in SGD steps on the mean loss over all labels. The model stays as it was."""
    before, model = dict(model.named_parameters()), copy.deepcopy(model)
    watch_calls(
        model, {}, lambda _: None, builds_masks=True
    )  # keeps packed documents apart, which test_packing.py checks by itself
    optimizer = torch.optim.SGD(model.parameters(), rate)
    for _ in range(steps):
        losses, counts = zip(*(summed_loss(model, rows) for rows in batches(model)), strict=True)
        (sum(losses) / sum(counts)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: (parameter - before[name]).detach() for name, parameter in model.named_parameters()}


class Module(L.LightningModule):
    def __init__(self, model, rate=RATE):
        super().__init__()
        self.rate = rate
        self.model, self.batches, self.started, self.share = model, batches(model), False, 1

    def on_train_start(self):
        self.started = True
        for block in (block for block in self.model.modules() if isinstance(block, FSDPModule)):
            block.register_forward_hook(self.note_share, with_kwargs=True)

    def note_share(self, _, args, kwargs, output):
        """The part of what a stack's first block was handed that leaves it on this rank."""
        entering, leaving = [*args, *kwargs.values()][0], output[0] if isinstance(output, tuple | list) else output
        self.share = min(self.share, leaving.numel() / entering.numel())

    def training_step(self, index):
        loss, count = summed_loss(self.model, self.batches[index])
        return {"loss": loss / count, "loss_weight": count}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


def trial(family, layout, auto=transformers.AutoModelForCausalLM, **options):
    """Call on the layout's ranks. Returns a verdict, such as ``exact``, ``refused`` or ``wrong``, and its detail."""
    by_experts = layout in EXPERT_LAYOUTS
    in_double = family in AMPLIFY_ROUNDING or (by_experts and family in AMPLIFY_IN_THREE_STEPS)
    steps, rate = (EXPERT_STEPS, EXPERT_RATE) if by_experts else (1, RATE)
    try:
        model = tiny(family, auto, **WITH_EXPERTS.get(family, {}) if by_experts else {})
        model.to(torch.float64 if in_double else torch.float32)
        if in_double and by_experts:
            model.set_experts_implementation("eager")  # the grouped product has no fp64
        assert not by_experts or any(map(has_experts_interface, model.modules())), "it has no experts"
        wanted = plain_update(model, steps, rate)
        assert all(change.isfinite().all() for change in wanted.values()), "its gradients are not finite"
    except Exception as error:
        return "no toy", _line(error)
    before, module = {name: p.detach().clone() for name, p in model.named_parameters()}, Module(model, rate)
    strategy = FSDP2SafeStrategy(**OPTIONS[layout], **options, timeout=60)
    settings = {
        "precision": "64-true" if in_double else "32-true",
        "accumulate_grad_batches": 1 + (layout not in DATA_PARALLEL and not by_experts),
    }
    trainer = ranks.trainer(strategy=strategy, max_steps=steps, **settings)
    try:
        trainer.fit(module, torch.utils.data.DataLoader([0, 1], batch_size=None))
    except Exception as error:
        refused = type(error) is ValueError and not module.started
        return ("refused", str(error)) if refused else ("crashed", _line(error))

    after = get_model_state_dict(module, options=StateDictOptions(full_state_dict=True))
    floor = max(change.norm() for change in wanted.values()) / 1000
    for name, change in wanted.items():
        error = (after[f"model.{name}"].cpu() - before[name] - change).norm() / (change.norm() + floor)
        if not error < TOLERANCE:
            return "wrong", f"{name} is off by {error:.1e} of its update"
    return _check_split(module, layout)


def _check_split(module, layout):
    for experts in filter(has_experts_interface, module.modules()) if layout in EXPERT_LAYOUTS else ():
        if len(experts.down_proj.to_local()) * OPTIONS[layout]["expert_parallel_size"] > experts.num_experts:
            return "unsplit", "a rank holds more than its share of the experts"
    weights = [weight for weight in module.parameters() if isinstance(weight, DTensor)]
    held = sum(weight.to_local().numel() for weight in weights) / sum(weight.numel() for weight in module.parameters())
    by_width = [w for w in weights if "tensor" in w.device_mesh.mesh_dim_names and w.placements[-1].is_shard()]
    if (
        (layout in DATA_PARALLEL and held > 0.6)
        or ("tp" in layout and not by_width)
        or (layout not in DATA_PARALLEL and module.share > 0.6)
        or (layout == "padding_free" and os.environ["RANK"] == "0" and module.share == 1)
    ):
        return "unsplit", f"a rank holds {held:.0%} of the weights and {module.share:.0%} of the tokens"
    return "exact" if held < 0.9 else "barely split", f"{held:.0%}"


def _line(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
