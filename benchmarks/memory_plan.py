"""Compare what ``lightning-safety plan`` predicts with the peaks of real runs of ``Trainer.fit``.

    python -m benchmarks.memory_plan                                        # small models, on the CPU
    TEST_DEVICE=cuda python -m benchmarks.memory_plan --measure FILE        # on one GPU of 80 GB
    python -m benchmarks.memory_plan --recorded FILE                        # against such a run, with no GPU

The ranks of a case share the GPU over NCCL, and cases run side by side as far as they fit.
"""

import argparse
import io
import json
import os
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from statistics import mean

import lightning as L
import psutil
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.meters import keep_tensors_from_gloo
from lightning_safety import FSDP2SafeStrategy
from lightning_safety.cli import main as command
from lightning_safety.parallel.options import PRECISIONS
from lightning_safety.preflight.limits import OFFLOAD_FLAG
from tests.support import ranks

GIB = 2**30
STEPS = 3
CAPS = (1.2, 1.14, 1.1, 1.07, 1.05, 1.03)  # of the peak: the limits under which further steps are tried

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "Llama 1.2B": ("llama", (2048, 4096, 24, 32, 32), {"vocab_size": 50260}),
    "Qwen2 0.5B": ("qwen2", (896, 4864, 24, 14, 2), {"vocab_size": 151936, "tie_word_embeddings": True}),
    "GPT-2 124M": ("gpt2", (), {}),
    "Mixtral 0.3B": ("mixtral", (768, 1536, 8, 12, 4), {}),
    "Llama 60M": ("llama", (512, 1536, 8, 8, 4), {}),
    "deep toy Llama": ("llama", (128, 64, 6, 4, 4), {"vocab_size": 96}),
    "wordy toy Qwen2": ("qwen2", (128, 64, 4, 4, 4), {"vocab_size": 4000}),
    "toy Mixtral": ("mixtral", (128, 256, 4, 4, 4), {"vocab_size": 96, "num_local_experts": 4}),
}
FLAGS = {
    "tensor_parallel_size": "--tp-size={}",
    "context_parallel_size": "--cp-size={}",
    "expert_parallel_size": "--ep-size={}",
    "sequence_parallel": "--sequence-parallel",
    "activation_checkpointing": "--enable-grad-ckpt",
    "fused_loss": "--fused-loss",
    "cpu_offload": "--cpu-offload",
}


@dataclass
class Case:
    model: str
    rows: int
    length: int
    layout: dict = field(default_factory=dict)
    devices: int = 1
    accumulation: int = 1
    precision: str = "bf16-mixed"
    lora_rank: int = 0

    @property
    def flags(self):
        accumulation = [f"--accumulate-grad-batches={self.accumulation}"] * (self.accumulation > 1)
        layout = [OFFLOAD_FLAG if v == "offload" else FLAGS[name].format(v) for name, v in self.layout.items()]
        return layout + accumulation + [f"--lora-rank={self.lora_rank}"] * bool(self.lora_rank)

    @property
    def name(self):
        return " ".join([f"{self.model}, {self.rows} x {self.length}, {self.devices} ranks", *self.flags])

    @property
    def config(self):
        family, sizes, settings = MODELS[self.model]
        return AutoConfig.for_model(family, **dict(zip(_SIZES, sizes, strict=False)), **settings)


RECOMPUTED, FUSED = {"activation_checkpointing": True}, {"fused_loss": True}
SHAPES = [("Llama 1.2B", 1, 4096), ("Qwen2 0.5B", 2, 2048), ("GPT-2 124M", 8, 1024), ("Mixtral 0.3B", 4, 2048)]
SPLIT = {"tensor_parallel_size": 2, "context_parallel_size": 2, "sequence_parallel": True}
CASES = [
    *(Case(*shape, layout) for shape in SHAPES for layout in ({}, RECOMPUTED)),
    Case("Qwen2 0.5B", 2, 2048, FUSED),
    Case("Qwen2 0.5B", 8, 4096, FUSED | RECOMPUTED),
    Case("Qwen2 0.5B", 8, 4096, FUSED | {"activation_checkpointing": "offload"}),
    Case("GPT-2 124M", 2, 1024, accumulation=2),
    Case("GPT-2 124M", 2, 1024, RECOMPUTED | {"cpu_offload": True}),
    Case("Llama 1.2B", 4, 4096, FUSED | RECOMPUTED, lora_rank=16),
    Case("Llama 60M", 2, 2048, devices=4),
    Case("Llama 60M", 4, 2048, FUSED | {"tensor_parallel_size": 2}, devices=4),
    Case("Llama 60M", 4, 8192, FUSED | RECOMPUTED | SPLIT, devices=4),
]
TOYS = [("deep toy Llama", 4, 256), ("wordy toy Qwen2", 2, 256), ("toy Mixtral", 2, 256)]
CPU_CASES = [Case(*shape, layout, precision="32-true") for shape in TOYS for layout in ({}, RECOMPUTED)]
CPU_CASES += [
    Case(*TOYS[0], devices=2, precision="32-true"),
    Case(*TOYS[0], {"tensor_parallel_size": 2, "sequence_parallel": True}, devices=2, precision="32-true"),
    Case(*TOYS[1], FUSED | {"context_parallel_size": 2}, devices=2, precision="32-true"),
    Case(*TOYS[0], precision="32-true", lora_rank=8),
    Case(*TOYS[2], {"expert_parallel_size": 2}, devices=2, precision="32-true"),
]


def predict(case):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as answer:
        case.config.save_pretrained(folder)
        sizes = [f"--devices={case.devices}", f"--micro-batch-size={case.rows}", f"--seq-length={case.length}"]
        sizes.append(f"--precision={case.precision}")
        assert command(["plan", folder, "--gpu-memory=80", "--json", *sizes, *case.flags]) == 0
    return json.loads(answer.getvalue())


class Training(L.LightningModule):
    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)  # the experts' memory depends on how the router happens to choose
        self.model = AutoModelForCausalLM.from_config(case.config)
        if case.lora_rank:
            lora = LoraConfig(r=case.lora_rank, target_modules="all-linear")
            self.model = get_peft_model(self.model.to(PRECISIONS[case.precision][1]), lora)

    def training_step(self, tokens):
        return self.model(input_ids=tokens, labels=tokens).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-5, foreach=True)  # which is the default on CUDA


def fit(module, case, steps, **settings):
    tokens = torch.randint(case.config.vocab_size, (steps * case.accumulation * case.devices * case.rows, case.length))
    trainer = ranks.trainer(
        strategy=FSDP2SafeStrategy(**case.layout, verify=False),
        precision=case.precision,
        max_steps=steps,
        accumulate_grad_batches=case.accumulation,
        gradient_clip_val=1.0,
        **settings,
    )
    trainer.fit(module, torch.utils.data.DataLoader(tokens, batch_size=case.rows))


def _copy_to_self(*tensors, **arguments):
    target, source = [value for value in (*tensors, *arguments.values()) if isinstance(value, torch.Tensor)]
    target.copy_(source)


def peak_on_cpu(case):
    """In GiB, from every allocation and release that torch's profiler sees."""
    if case.devices == 1:  # older torch still calls on gloo, and the profiler misses what gloo's threads release
        dist.all_gather_into_tensor = dist.reduce_scatter_tensor = _copy_to_self
    keep_tensors_from_gloo()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        fit(Training(case), case, steps=2, accelerator="cpu")
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(accumulate(event.nbytes() for event in events)) / GIB


class Gauge(L.Callback):
    """Takes its readings after a few steps. Further steps run under ever tighter limits, until one is hit."""

    def __init__(self):
        self.readings, self.cap = {}, None

    def on_train_batch_end(self, trainer, _module, _outputs, _batch, index):
        if (index + 1) % trainer.accumulate_grad_batches or trainer.global_step < STEPS:
            return
        if trainer.global_step == STEPS:
            self.readings = {
                "allocated": torch.cuda.max_memory_allocated() / GIB,
                "reserved": torch.cuda.max_memory_reserved() / GIB,
                "outside": on_device() - torch.cuda.memory_reserved() / GIB,
                "host": psutil.Process().memory_info().rss / GIB,
            }
        self.readings["tightest"] = self.cap
        self.cap = CAPS[min(trainer.global_step - STEPS, len(CAPS) - 1)]
        torch.cuda.empty_cache()
        share = self.cap * self.readings["allocated"] * GIB / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(share)


def on_device():
    """The GiB that the driver counts for this process."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return float(used.get(str(os.getpid()), "nan")) / 1024


def train(case):
    with torch.device("cuda"):  # only because random numbers are drawn faster there
        module, gauge = Training(case).cpu(), Gauge()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with suppress(torch.OutOfMemoryError):  # which one rank among several could not survive
        fit(module, case, STEPS + len(CAPS) * (case.devices == 1), callbacks=[gauge])
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return gauge.readings | {"machine": f"{torch.cuda.get_device_name()}, {versions}"}


def measure(record):
    readings, running, gpu_freed = {}, {}, threading.Condition()

    def run(case):
        room = 1.1 * case.devices * ranks.run(1, predict, case)[0]["gpu_needed_gib"]
        with gpu_freed:
            gpu_freed.wait_for(lambda: sum(running.values()) + room < 76)
            running[case.name] = room
        try:
            readings[case.name] = ranks.run(case.devices, train, case)[0]
        finally:
            with gpu_freed:
                del running[case.name]
                record.write_text(json.dumps(dict(readings), indent=1, sort_keys=True) + "\n")
                gpu_freed.notify_all()

    with ThreadPoolExecutor(len(CASES)) as pool:
        list(pool.map(run, CASES))


def compare(record):
    readings = json.loads(record.read_text())
    print(*{reading["machine"] for reading in readings.values()}, "(GiB)", end="\n\n")
    print(
        "| case | predicted | allocated | error | reserved | outside torch | tightest limit | host | predicted host |"
    )
    print("|---" * 9 + "|")
    worst = 0.0
    for case in CASES:
        predicted, real = predict(case), readings[case.name]
        error = predicted["gpu_gib"] / real["allocated"] - 1
        worst = max(worst, abs(error))
        print(
            f"| {case.name} | {predicted['gpu_gib']:.2f} | {real['allocated']:.2f} | {error:+.1%} | "
            f"{real['reserved']:.2f} | {real['outside']:.2f} | {real['tightest'] or ''} | {real['host']:.1f} | "
            f"{predicted['host_gib'] / case.devices:.1f} |"
        )
    return worst


def compare_on_cpu():
    print("| case | predicted (MiB) | real (MiB) | error |", "|---" * 4 + "|", sep="\n")
    worst = 0.0
    for case in CPU_CASES:
        # The ranks hold the same, but the profiler misses what gloo's threads release, which can only add.
        # Experts that are shared out get unlike numbers of tokens, and the prediction is for an even share.
        typical = mean if "expert_parallel_size" in case.layout else min
        predicted, real = predict(case)["gpu_gib"], typical(ranks.run(case.devices, peak_on_cpu, case))
        worst = max(worst, abs(error := predicted / real - 1))
        print(f"| {case.name} | {1024 * predicted:.1f} | {1024 * real:.1f} | {error:+.1%} |")
    return worst


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--measure", type=Path, metavar="FILE", help="train on the GPU, and record the readings here")
    parser.add_argument("--recorded", type=Path, metavar="FILE", help="compare with the readings of an earlier run")
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure)
    record = arguments.measure or arguments.recorded
    raise SystemExit(int((compare(record) if record else compare_on_cpu()) > 0.1))
