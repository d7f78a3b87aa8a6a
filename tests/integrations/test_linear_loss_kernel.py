"""What NeMo's ``use_linear_ce_loss=True`` does with the real Triton kernel, which needs a GPU but not NeMo."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_safety import FSDP2SafeStrategy
from tests.support import models, ranks

pytestmark = pytest.mark.gpu


class LinearLoss(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = models.model(tie_word_embeddings=True)

    def training_step(self, batch):
        from cut_cross_entropy import linear_cross_entropy

        hidden = self.model(batch["input_ids"], output_hidden_states=True, logits_to_keep=1).hidden_states[-1]
        head, labels = self.model.get_output_embeddings().weight, batch["labels"].roll(-1, 1)
        count = (labels != -100).sum()
        loss = linear_cross_entropy(hidden, head, targets=labels, reduction="sum", shift=False, filter_eps=None)
        return {"loss": loss / count, "loss_weight": count}

    def on_before_optimizer_step(self, optimizer):
        self.gradients = {name: p.grad.full_tensor().float().cpu() for name, p in self.model.named_parameters()}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def gradients(options, rows, precision):
    module = LinearLoss()
    trainer = ranks.trainer(strategy=FSDP2SafeStrategy(**options), precision=precision, max_steps=1)
    trainer.fit(module, DataLoader(models.rows(), batch_size=rows))
    return module.gradients


@pytest.mark.parametrize(
    ("size", "rows", "options", "precision"),
    [
        (2, 2, {}, "bf16-true"),
        (4, 4, {"tensor_parallel_size": 2, "context_parallel_size": 2, "sequence_parallel": True}, "bf16-mixed"),
    ],
)
def test_the_kernel_gives_the_gradients_of_the_plain_loss(size, rows, options, precision):
    pytest.importorskip("cut_cross_entropy")
    reference, batch = models.model(tie_word_embeddings=True), torch.utils.data.default_collate(models.rows())
    reference(batch["input_ids"], labels=batch["labels"]).loss.backward()
    got = ranks.run(size, gradients, options, rows, precision)[0]
    for name, parameter in reference.named_parameters():
        assert (got[name] - parameter.grad).norm() < 0.05 * parameter.grad.norm(), name
