"""Fine-tune a Hugging Face language model on texts or conversations: fully, with LoRA, or with LoRA in 4 bits.

    python finetune.py
    python finetune.py --data station_chat.jsonl --lora-rank 16 --load-in-4bit --max-steps 40
    python finetune.py --data notes.jsonl --devices 4 --tp-size 2 --cp-size 2 --sequence-parallel

The default text is a made-up weather log. A second run goes on from the checkpoint in --ckpt-folder. Each run prints
the held-out perplexity before and after, and an answer, and ends with a folder that transformers loads. Copy this file
with finetune_data.py. Only ``from_pretrained``, the ``strategy`` and the ``callbacks`` are ours.
"""

import argparse
import hashlib
import json
import math
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import finetune_data as data
import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, TQDMProgressBar
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, BitsAndBytesConfig

from lightning_safety import FSDP2SafeStrategy, from_pretrained, safety_callbacks

ON_GPU = torch.cuda.is_available()
PRECISION, DTYPE = ("bf16-mixed", torch.bfloat16) if ON_GPU else ("32-true", torch.float32)


class FineTuner(L.LightningModule):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.args, self.model = args, None

    def configure_model(self) -> None:
        if self.model is not None:
            return
        args, options = self.args, {}
        if args.load_in_4bit:
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=DTYPE,
            )
        self.model = from_pretrained(args.model, **options)  # loaded here, each rank reads only its own shards
        if args.liger and ON_GPU:
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(self.model, fused_linear_cross_entropy=False)
        elif args.liger:
            self.trainer.print("--liger is off: its kernels need a GPU.")
        if rank := args.lora_rank:
            from peft import LoraConfig, get_peft_model

            lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
            self.model = get_peft_model(self.model, lora)

    def training_step(self, batch: dict) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict) -> None:
        labels = int((batch["labels"][:, 1:] != data.IGNORED).sum())
        self.log("val_loss", self.model(**batch).loss, batch_size=labels, prog_bar=True)

    def configure_optimizers(self) -> dict:
        def share_of_lr(step: int) -> float:
            """A linear warm-up, and then half a cosine down to a tenth."""
            warmup, steps = self.args.warmup_steps, self.args.max_steps
            if step < warmup:
                return (step + 1) / (warmup + 1)
            return 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / max(steps - warmup, 1))

        optimizer = torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=self.args.lr, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_lr)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def answer(module: FineTuner, tokenizer, row: dict, is_chat: bool) -> str:
    """What the model makes of a held-out row: its first question, or its first words. Every rank must call this."""
    start = int((row["labels"] != data.IGNORED).nonzero()[0]) if is_chat else min(len(row["labels"]) // 2, 16)
    prompt = row["input_ids"][None, :start].to(module.device)
    output = module.model.eval().generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=min(48 if is_chat else 16, module.args.seq_length - start),
        eos_token_id=tokenizer.convert_tokens_to_ids(data.Chat(tokenizer).stop) if is_chat else tokenizer.eos_token_id,
        do_sample=False,
    )
    asked, said = (tokenizer.decode(part, skip_special_tokens=True) for part in (prompt[0], output[0, start:]))
    return f"Prompt: {asked!r}\nAnswer: {said!r}"


def require_same_run(folder: Path, run: dict) -> None:
    """A checkpoint brings its weights, rate and step count along. With other data, nothing would be left to train."""
    if not (folder / "last.ckpt").exists():
        if any(folder.glob("*-step-*")):
            sys.exit(f"{folder} holds the export of an earlier run. For a new run, give another --ckpt-folder.")
    elif (note := folder / "run.json").exists():
        earlier = json.loads(note.read_text())
        if changed := [name for name, value in earlier.items() if run.get(name) != value]:
            sys.exit(
                f"The run in {folder} differs from this one in {' and '.join(changed)}. For a new run, give another "
                f"--ckpt-folder. To go on from its checkpoint all the same, delete {note} and raise --max-steps."
            )


def export(checkpoint: Path, tokenizer, out: Path, merge: bool) -> None:
    # An earlier run may have ended at this step. The config is the last file that an export writes.
    if not any((out / name).exists() for name in ("config.json", "adapter_config.json")):
        command = [sys.executable, "-m", "lightning_safety", "export", checkpoint, out, *["--merge"] * merge]
        if status := subprocess.call(command):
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
    add, add_source = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("--model", help="a name on the Hugging Face hub, or a folder; by default SmolLM2-135M, or its -Instruct")
    text = Path(__file__).with_name("station_log.txt")
    add_source("--data", type=Path, default=text, help='UTF-8 text, or JSON lines with "text" or "messages"')
    add_source("--dataset", help="a name or a folder for the datasets library, with one of these columns")
    add("--split", default="train", help="of --dataset, such as train[:5000]")
    add("--seq-length", type=count, default=128, help="tokens per row")
    add("--no-packing", action="store_true", help="give each conversation a row of its own")
    add("--lora-rank", type=count, help="train a LoRA adapter on all linear layers; needs peft")
    add("--load-in-4bit", action="store_true", help="keep the base under the adapter in NF4; needs bitsandbytes")
    add("--merge", action="store_true", help="export the adapter merged into its base")
    add("--max-steps", type=count, default=10)
    add("--warmup-steps", type=int, help="by default a tenth of --max-steps")
    add("--lr", type=float, help="the peak; by default 1e-4, or 1e-3 for LoRA")
    add("--accumulate", type=count, default=1, help="rows per data-parallel rank in a step")
    add("--save-every", type=count, default=100, help="steps between validations, and between checkpoints")
    add("--ckpt-folder", type=Path, default=Path("finetuned"), help="for checkpoints, logs and the model")
    add("--strategy", choices=["fsdp2"], default="fsdp2")
    add("--devices", type=count, default=devices, help="ranks per node; by default all GPUs, or two CPU ranks")
    add("--num-nodes", type=count, default=1)
    add("--tp-size", type=count, default=1, help="tensor-parallel ranks")
    add("--cp-size", type=count, default=1, help="context-parallel ranks")
    add("--dp-size", type=count, help="data-parallel ranks; by default those that are left")
    add("--enable-grad-ckpt", action="store_true", help="recompute each block in backward")
    add("--sequence-parallel", action="store_true", help="split the sequence over the tensor-parallel ranks")
    add("--liger", action="store_true", help="use Liger's kernels; needs a GPU and liger-kernel")
    args = parser.parse_args()

    args.lr = (1e-3 if args.lora_rank else 1e-4) if args.lr is None else args.lr
    args.warmup_steps = args.max_steps // 10 if args.warmup_steps is None else max(args.warmup_steps, 0)
    ranks, group_size = args.devices * args.num_nodes, args.tp_size * args.cp_size
    if (needed := (args.dp_size or max(ranks // group_size, 1)) * group_size) != ranks:
        sys.exit(f"--dp-size x --tp-size x --cp-size is {needed}, but there are {ranks} ranks.")
    if (args.load_in_4bit or args.merge) and not args.lora_rank:
        sys.exit("--load-in-4bit and --merge are for an adapter. Add --lora-rank 16.")
    if args.seq_length < 2:
        sys.exit("--seq-length must be 2 or more, since each token is predicted from those before it.")
    for flag, is_used, package in [
        ("--dataset", args.dataset, "datasets"),
        ("--lora-rank", args.lora_rank, "peft"),
        ("--load-in-4bit", args.load_in_4bit, "bitsandbytes"),
        ("--liger", args.liger and ON_GPU, "liger-kernel"),
    ]:
        if is_used and not find_spec(package.replace("-", "_")):
            sys.exit(f"{flag} needs `pip install {package}`.")
    return args


def main() -> None:
    args, cut = parse_arguments(), 0
    source = f"--dataset {args.dataset!r}" if args.dataset else f"--data {str(args.data)!r}"
    with data.exit_if_unusable(source):
        records = data.read_dataset(args.dataset, args.split) if args.dataset else data.read_file(args.data)
        is_chat = data.is_chat(records)
    args.model = args.model or "HuggingFaceTB/SmolLM2-135M" + "-Instruct" * is_chat
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    with data.exit_if_unusable(source):
        if is_chat:
            train, held_out, cut = data.chat_rows(records, tokenizer, args.seq_length, not args.no_packing)
        else:
            train, held_out = data.text_rows(records, tokenizer, args.seq_length)

    tokens = hashlib.sha256(b"".join(column.numpy().tobytes() for row in train for column in row.values()))
    run = {"its data or --seq-length": tokens.hexdigest(), "--model": args.model, "--lr": args.lr}
    run |= {"--lora-rank": args.lora_rank, "--load-in-4bit": args.load_in_4bit}
    require_same_run(args.ckpt_folder, run)

    L.seed_everything(0, verbose=False)
    last, save_every = args.ckpt_folder / "last.ckpt", min(args.max_steps, args.save_every)
    checkpoints = ModelCheckpoint(args.ckpt_folder, every_n_train_steps=save_every, save_top_k=0, save_last=True)
    trainer = L.Trainer(
        strategy=FSDP2SafeStrategy(
            tensor_parallel_size=args.tp_size,
            context_parallel_size=args.cp_size,
            sequence_parallel=args.sequence_parallel,
            activation_checkpointing=args.enable_grad_ckpt,
        ),
        accelerator="gpu" if ON_GPU else "cpu",
        devices=args.devices,
        num_nodes=args.num_nodes,
        precision=PRECISION,
        max_steps=args.max_steps,
        accumulate_grad_batches=args.accumulate,
        gradient_clip_val=1.0,
        val_check_interval=args.save_every * args.accumulate,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        default_root_dir=args.ckpt_folder,
        enable_model_summary=False,
        callbacks=[*safety_callbacks(), checkpoints, TQDMProgressBar()],
    )
    module = FineTuner(args)

    def report(when: str) -> None:
        loss = trainer.validate(module, DataLoader(held_out), verbose=False)[0]["val_loss"]
        trainer.print(f"Held-out perplexity {when}: {torch.tensor(loss).exp():.2f} (loss {loss:.3f})")

    report("before")
    if cut:
        trainer.print(f"{cut} of {len(records)} conversations are cut short. Raise --seq-length to keep them whole.")
    if resume_from := "last" if last.exists() else None:
        trainer.print(f"Going on from {last}, with its --lr. For a new run, give another --ckpt-folder.")
    if trainer.is_global_zero:
        args.ckpt_folder.mkdir(parents=True, exist_ok=True)
        (args.ckpt_folder / "run.json").write_text(json.dumps(run))
    trainer.fit(module, DataLoader(train, shuffle=True), DataLoader(held_out), ckpt_path=resume_from)
    if trainer.global_step % save_every:
        trainer.save_checkpoint(last)
    report("after")
    trainer.print(answer(module, tokenizer, held_out[0], is_chat))
    if trainer.is_global_zero:
        name = f"{'merged' if args.merge else 'model'}-step-{trainer.global_step}"
        export(last, tokenizer, args.ckpt_folder / name, args.merge)


if __name__ == "__main__":
    main()
