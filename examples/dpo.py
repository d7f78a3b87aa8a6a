"""Direct preference optimization: make chosen answers likelier than rejected ones, relative to a frozen reference.

    python dpo.py --data pairs.jsonl --max-steps 200

The reference is sharded too, and checkpoints leave it out. Copy this file with preference_data.py and finetune_data.py.
"""

import lightning as L
import preference_data
import torch
from torch.nn.functional import cross_entropy, logsigmoid
from transformers import AutoTokenizer

from lightning_safety import from_pretrained, safety_callbacks

BETA = 0.1  # the larger, the closer the model stays to the reference


def log_likelihoods(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    """Of each row's answer."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    return -cross_entropy(logits[:, :-1].float().transpose(1, 2), batch["labels"][:, 1:], reduction="none").sum(1)


class DPO(L.LightningModule):
    def __init__(self, name: str, lr: float) -> None:
        super().__init__()
        self.name, self.lr, self.model = name, lr, None

    def configure_model(self) -> None:
        if self.model is None:
            self.model = from_pretrained(self.name)
            self.reference = from_pretrained(self.name).requires_grad_(False).eval()
            for layer in self.model.modules():  # or the two would differ before any training
                if isinstance(layer, torch.nn.Dropout):
                    layer.p = 0.0

    def margins(self, batch: dict) -> torch.Tensor:
        with torch.no_grad():
            reference = log_likelihoods(self.reference, batch)
        chosen, rejected = (log_likelihoods(self.model, batch) - reference).chunk(2)
        return BETA * (chosen - rejected)

    def training_step(self, batch: dict) -> torch.Tensor:
        loss = -logsigmoid(self.margins(batch)).mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict) -> None:
        margins = self.margins(batch)
        metrics = {"val_loss": -logsigmoid(margins).mean(), "val_accuracy": (margins > 0).float().mean()}
        self.log_dict(metrics, batch_size=len(margins))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.model.parameters(), lr=self.lr)


def main() -> None:
    args = preference_data.parse_arguments(__doc__, "dpo")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    train, held_out = preference_data.loaders(args, tokenizer)
    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        strategy="fsdp2_safe",
        accelerator="gpu" if torch.cuda.is_available() else "cpu",
        devices=args.devices,
        precision="bf16-mixed" if torch.cuda.is_available() else "32-true",
        max_steps=args.max_steps,
        gradient_clip_val=1.0,
        log_every_n_steps=1,
        default_root_dir=args.out,
        callbacks=safety_callbacks(),
    )
    trainer.fit(module := DPO(args.model, args.lr), train)
    (scores,) = trainer.validate(module, held_out, verbose=False)
    trainer.print(f"Held-out loss: {scores['val_loss']:.3f}, accuracy: {scores['val_accuracy']:.2f}")
    module.model.save_pretrained(args.out / "model")  # on every rank
    if trainer.is_global_zero:
        tokenizer.save_pretrained(args.out / "model")


if __name__ == "__main__":
    main()
