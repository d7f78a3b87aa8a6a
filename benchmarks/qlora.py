"""QLoRA on one device, beside transformers with PEFT and bitsandbytes: tokens per second, and peak memory.

    python benchmarks/qlora.py [--tiny] [--rounds N]

All load one Llama with random weights from a folder, in NF4 with double quantization, and train LoRA of rank 16 on
every linear layer with activation checkpointing and AdamW. "peft-prepared" calls prepare_model_for_kbit_training, as
PEFT's guide does, and "peft" spares itself that function's fp32 embeddings. The script fails if the losses differ.
"""

import argparse
import gc
import logging
import os
import sys
import tempfile
import warnings
from dataclasses import dataclass
from importlib.metadata import version
from statistics import median
from typing import Any

import lightning as L
import torch
from meters import PeakMemory, Stopwatch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

from lightning_safety import FSDP2SafeStrategy, from_pretrained, safety_callbacks

ON_GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
WARM_UP, STEPS = 3, 9  # the last step of the warm-up is the one whose memory is measured
MOST_GAP = 0.002  # between the last losses
OURS = {"ours-default": {}, "ours-fused": {"fused_loss": True}, "ours": {"fused_loss": True, "compile": True}}


@dataclass(frozen=True)
class Job:
    vocabulary: int
    width: int
    inner_width: int
    layers: int
    heads: int
    length: int
    rows: int


# A quarter of Llama-3-8B's layers and of its vocabulary, so that the head has its true share.
WIDE = Job(32_064, 4096, 14_336, layers=8, heads=32, length=4096, rows=2)
SMALL = Job(4096, 512, 1792, layers=2, heads=8, length=256, rows=2)
TINY = Job(256, 64, 128, layers=2, heads=4, length=32, rows=2)


class Learner(L.LightningModule):
    def __init__(self, folder: str, contender: str) -> None:
        super().__init__()
        self.folder, self.contender = folder, contender

    def configure_model(self) -> None:
        settings = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=DTYPE
        )
        load = from_pretrained if self.contender in OURS else AutoModelForCausalLM.from_pretrained
        model = load(self.folder, quantization_config=settings, dtype=DTYPE).train()
        if self.contender == "peft-prepared":
            model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        torch.manual_seed(0)
        self.model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-4, fused=True)


def save_base(job: Job, folder: str) -> None:
    config = LlamaConfig(
        vocab_size=job.vocabulary,
        hidden_size=job.width,
        intermediate_size=job.inner_width,
        num_hidden_layers=job.layers,
        num_attention_heads=job.heads,
        num_key_value_heads=job.heads // 4,
        max_position_embeddings=job.length,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=DTYPE).save_pretrained(folder)


def train(job: Job, folder: str, contender: str) -> tuple[float, int, float]:
    """The tokens per second, the peak bytes of a step, and the last loss."""
    gc.collect()
    tokens = torch.randint(job.vocabulary, (STEPS * job.rows, job.length), generator=torch.Generator().manual_seed(0))
    stopwatch, memory = Stopwatch(WARM_UP), PeakMemory(WARM_UP)
    setup: dict[str, Any] = {"callbacks": [memory, stopwatch]}
    if contender in OURS:
        setup = {"strategy": FSDP2SafeStrategy(**OURS[contender]), "callbacks": setup["callbacks"] + safety_callbacks()}
    with tempfile.TemporaryDirectory() as logs:
        L.Trainer(
            **setup,
            accelerator="gpu" if ON_GPU else "cpu",
            devices=1,
            precision="bf16-mixed" if ON_GPU else "32-true",
            max_steps=STEPS,
            use_distributed_sampler=False,  # which would shuffle
            default_root_dir=logs,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Learner(folder, contender), DataLoader(list(tokens), job.rows, pin_memory=ON_GPU))
    return job.rows * job.length / stopwatch.seconds_per_step, memory.peak, stopwatch.loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3, help="in which the contenders take turns")
    parser.add_argument("--tiny", action="store_true", help="a toy model without compile, to try the script")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds starts at 1")
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning\\.")

    job = TINY if arguments.tiny else WIDE if ON_GPU else SMALL
    names = ["peft", "peft-prepared", *(name for name in OURS if not (arguments.tiny and "compile" in OURS[name]))]
    with tempfile.TemporaryDirectory() as folder:
        save_base(job, folder)
        turns = [{name: train(job, folder, name) for name in names} for _ in range(arguments.rounds)]

    device = torch.cuda.get_device_name() if ON_GPU else f"{os.cpu_count()} CPU cores"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft", "bitsandbytes"))
    print(f"{device}; {libraries}", job, sep="\n")
    print(f"{'':16}{'tokens/s':>10}  {'over peft (least to most)':27}{'peak MiB':>10}{'over peft':>11}{'loss':>9}")
    (_, their_peak, their_loss), last = turns[-1]["peft"], turns[-1]
    for name, (_, peak, loss) in last.items():
        rate, ratios = median(turn[name][0] for turn in turns), [turn[name][0] / turn["peft"][0] for turn in turns]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name:16}{rate:10,.0f}  {spread:27}{peak / 2**20:10,.1f}{peak / their_peak:11.2f}{loss:9.4f}")
    if not all(abs(loss / their_loss - 1) <= MOST_GAP for *_, loss in last.values()):
        sys.exit(f"The last losses differ by more than {MOST_GAP:.1%}.")


if __name__ == "__main__":
    main()
