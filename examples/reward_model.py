"""Train a reward model, which scores a chosen answer above a rejected one, with the Bradley-Terry loss.

    python reward_model.py --data pairs.jsonl --max-steps 200

Copy this file with preference_data.py and finetune_data.py.
"""

import lightning as L
import preference_data
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lightning_safety import from_pretrained, safety_callbacks


class RewardModel(L.LightningModule):
    def __init__(self, name: str, padding_token: int, lr: float) -> None:
        super().__init__()
        self.name, self.padding_token, self.lr, self.model = name, padding_token, lr, None

    def configure_model(self) -> None:
        if self.model is None:  # the head is new, and scores the last token that is not padding
            options = {"num_labels": 1, "pad_token_id": self.padding_token}
            self.model = from_pretrained(self.name, auto_class=AutoModelForSequenceClassification, **options)

    def margins(self, batch: dict) -> torch.Tensor:
        scores = self.model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        chosen, rejected = scores.float().flatten().chunk(2)
        return chosen - rejected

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
    args = preference_data.parse_arguments(__doc__, "reward-model")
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
    trainer.fit(module := RewardModel(args.model, preference_data.padding_token(tokenizer), args.lr), train)
    (scores,) = trainer.validate(module, held_out, verbose=False)
    trainer.print(f"Held-out loss: {scores['val_loss']:.3f}, accuracy: {scores['val_accuracy']:.2f}")
    module.model.save_pretrained(args.out / "model")  # on every rank
    if trainer.is_global_zero:
        tokenizer.save_pretrained(args.out / "model")


if __name__ == "__main__":
    main()
