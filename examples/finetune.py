"""Fine-tune a Hugging Face language model on a text, and print its held-out perplexity before and after.

    python finetune.py
    python finetune.py --data notes.jsonl --devices 4 --tp-size 2 --cp-size 2 --sequence-parallel

The default text is a made-up weather log. A second run goes on from the checkpoint in --ckpt-folder, and each run ends
with a folder that transformers loads. Only ``from_pretrained``, the ``strategy`` and the ``callbacks`` are ours.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from torch.utils.data import DataLoader
from torchmetrics.text import Perplexity
from transformers import AutoTokenizer

from lightning_safety import FSDP2SafeStrategy, from_pretrained, safety_callbacks

IGNORED = -100
MAX_DATA_MB = 50  # the whole file is tokenized in memory, on every rank


class FineTuner(L.LightningModule):
    def __init__(self, load_model: Callable[[], torch.nn.Module], learning_rate: float) -> None:
        super().__init__()
        self.load_model, self.learning_rate, self.model = load_model, learning_rate, None
        self.perplexity = Perplexity(ignore_index=IGNORED)

    def configure_model(self) -> None:
        if self.model is None:  # loaded here, each rank reads only its own shards
            self.model = self.load_model()

    def training_step(self, batch: dict) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict) -> None:
        logits = self.model(input_ids=batch["input_ids"]).logits
        self.perplexity.update(logits[:, :-1].float(), batch["labels"][:, 1:])
        self.log("perplexity", self.perplexity)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate, fused=True)


def read_texts(path: Path) -> list[str]:
    """A text file as one document, or the "text" of each line of a JSON-lines file."""
    if path.stat().st_size > MAX_DATA_MB * 10**6:
        raise ValueError(f"the file is larger than this example's limit of {MAX_DATA_MB} MB")
    lines = [(n, line) for n, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1) if line.strip()]
    if not lines:
        raise ValueError("the file is empty")
    if path.suffix.lower() not in (".jsonl", ".json", ".ndjson"):
        return ["\n".join(line for _, line in lines)]
    texts = []
    for number, line in lines:
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON: {error.msg}") from None
        if not isinstance(record, dict) or not isinstance(record.get("text"), str):
            raise ValueError(f'line {number} is not of the form {{"text": "..."}}')
        texts.append(record["text"])
    return texts


def make_rows(texts: list[str], tokenizer, length: int, data_ranks: int) -> tuple[list[dict], list[dict]]:
    """Rows to train on, and the last tenth of them (32 at most) held out."""

    def row(tokens: list[int]) -> dict:
        labels = torch.tensor(tokens + [IGNORED] * (length - len(tokens)))
        return {"input_ids": labels.clamp(min=0), "labels": labels}

    # split_special_tokens: a "<|endoftext|>" in the user's text stays text.
    documents = tokenizer(texts, split_special_tokens=True, verbose=False).input_ids
    tokens = [token for document in documents for token in (*document, tokenizer.eos_token_id) if token is not None]
    if len(tokens) < 4:
        raise ValueError("there is too little text to train on some of it and hold out the rest")
    held = min(max(len(tokens) // 10, 2), 32 * length)
    train, held_out = (
        [row(part[i : i + length]) for i in range(0, len(part), length)] for part in (tokens[:-held], tokens[-held:])
    )
    # Rows without labels even out the ranks. Lightning's sampler would repeat real ones, and count them twice.
    return train, held_out + [row([])] * (-len(held_out) % data_ranks)


def export(checkpoint: Path, tokenizer, out: Path) -> None:
    if not (out / "config.json").exists():  # an earlier run may have ended at this step
        if status := subprocess.call([sys.executable, "-m", "lightning_safety", "export", checkpoint, out]):
            sys.exit(status)
        tokenizer.save_pretrained(out)
    print(f"The model and its tokenizer are in {out}")


def parse_arguments() -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError("must be 1 or more")
        return int(text)

    devices = int(os.environ.get("LOCAL_WORLD_SIZE", torch.cuda.device_count() or 2))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hugging Face hub, or a folder")
    add("--data", type=Path, default=Path(__file__).with_name("station_log.txt"), help="UTF-8 text or JSON lines")
    add("--strategy", choices=["fsdp2"], default="fsdp2")
    add("--devices", type=count, default=devices, help="ranks per node; by default all GPUs, or two CPU ranks")
    add("--num-nodes", type=count, default=1)
    add("--seq-length", type=count, default=128, help="tokens per row")
    add("--max-steps", type=count, default=10)
    add("--lr", type=float, default=1e-4)
    add("--ckpt-folder", type=Path, default=Path("finetuned"), help="for checkpoints, logs and the model")
    add("--tp-size", type=count, default=1, help="tensor-parallel ranks")
    add("--cp-size", type=count, default=1, help="context-parallel ranks")
    add("--dp-size", type=count, help="data-parallel ranks; by default those that are left")
    add("--enable-grad-ckpt", action="store_true", help="recompute each block in backward")
    add("--sequence-parallel", action="store_true", help="split the sequence over the tensor-parallel ranks")
    add("--liger", action="store_true", help="use Liger's kernels; needs a GPU and liger-kernel")
    args = parser.parse_args()

    ranks, group_size = args.devices * args.num_nodes, args.tp_size * args.cp_size
    args.dp_size = args.dp_size or max(ranks // group_size, 1)
    if args.dp_size * group_size != ranks:
        sys.exit(f"--dp-size x --tp-size x --cp-size is {args.dp_size * group_size}, but there are {ranks} ranks.")
    return args


def main() -> None:
    args, on_gpu = parse_arguments(), torch.cuda.is_available()
    if args.liger and on_gpu and not find_spec("liger_kernel"):
        sys.exit("--liger needs `pip install liger-kernel`.")
    try:
        texts = read_texts(args.data)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use --data {str(args.data)!r}: {getattr(error, 'strerror', error)}")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    try:
        train, held_out = make_rows(texts, tokenizer, args.seq_length, args.dp_size)
    except ValueError as error:
        sys.exit(f"Cannot use --data {str(args.data)!r}: {error}")

    L.seed_everything(0, verbose=False)
    last, save_every = args.ckpt_folder / "last.ckpt", min(args.max_steps, 100)
    checkpoints = ModelCheckpoint(args.ckpt_folder, every_n_train_steps=save_every, save_top_k=0, save_last=True)
    trainer = L.Trainer(
        strategy=FSDP2SafeStrategy(
            tensor_parallel_size=args.tp_size,
            context_parallel_size=args.cp_size,
            sequence_parallel=args.sequence_parallel,
            activation_checkpointing=args.enable_grad_ckpt,
        ),
        accelerator="gpu" if on_gpu else "cpu",
        devices=args.devices,
        num_nodes=args.num_nodes,
        precision="bf16-mixed" if on_gpu else "32-true",
        max_steps=args.max_steps,
        gradient_clip_val=1.0,
        log_every_n_steps=1,
        default_root_dir=args.ckpt_folder,
        enable_model_summary=False,
        callbacks=[*safety_callbacks(), checkpoints, TQDMProgressBar()],
    )

    def load_model() -> torch.nn.Module:
        model = from_pretrained(args.model)
        if args.liger and on_gpu:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(model, fused_linear_cross_entropy=False)
        elif args.liger:
            trainer.print("--liger is off: its kernels need a GPU.")
        return model

    module = FineTuner(load_model, args.lr)

    def perplexity() -> float:
        return trainer.validate(module, DataLoader(held_out), verbose=False)[0]["perplexity"]

    before = perplexity()
    trainer.print(f"Held-out perplexity before: {before:.2f}")
    trainer.fit(module, DataLoader(train, shuffle=True), ckpt_path="last" if last.exists() else None)
    if trainer.global_step % save_every:
        trainer.save_checkpoint(last)
    trainer.print(f"Held-out perplexity after: {perplexity():.2f}")
    if trainer.is_global_zero:
        export(last, tokenizer, args.ckpt_folder / f"model-step-{trainer.global_step}")


if __name__ == "__main__":
    main()
