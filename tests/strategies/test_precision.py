"""Precisions, loss scaling, clipping and optimizers."""

import os
from functools import partial

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import default_collate

from tests.support import models, parity, ranks
from tests.support.layouts import CP, OFFLOAD, SP, TP

# A large epsilon keeps Adam's update in proportion to the gradient.
ADAM = partial(torch.optim.AdamW, lr=0.1, eps=1.0, weight_decay=0.1)


def check(**case):
    parity.assert_parity(**case)


def fp16(scale):
    """Lightning turns precision="16-mixed" into bf16 on a CPU, but takes the plugin as it is."""
    device = "cuda" if ranks.ON_GPU else "cpu"
    return MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=scale))


@pytest.mark.parametrize(
    ("options", "algorithm", "optimizer"),
    [
        (TP, "norm", partial(ADAM, fused=True)),
        (SP | OFFLOAD, "norm", partial(ADAM, foreach=True)),
        ({"replicate_size": 2}, "norm", parity.SGD),
        (TP, "value", parity.SGD),
    ],
    ids=["tp, fused", "sp, offload, foreach", "replicas", "by value"],
)
def test_clipping(options, algorithm, optimizer):
    limit = 0.5 if algorithm == "norm" else 0.01
    settings = {"gradient_clip_val": limit, "gradient_clip_algorithm": algorithm}
    ranks.run(2, check, options=options, optimizer=optimizer, **settings)


def check_fp16(options):
    settings = {"plugins": fp16(256.0), "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
    parity.assert_parity(options, optimizer=partial(ADAM, fused=True), tolerance=0.03, **settings)


@pytest.mark.parametrize("options", [OFFLOAD, SP], ids=["offload", "sp"])
def test_fp16_with_clipping_accumulation_and_a_fused_optimizer(options):
    ranks.run(2, check_fp16, options)


def overflow_on_rank_one(algorithm):
    def step(model, batch):
        return parity.model_loss(model, batch) * (1e9 if os.environ["RANK"] == "1" else 1)

    module = parity.Task(models.model(), step, ADAM)
    trainer = parity.trainer(plugins=fp16(256.0), gradient_clip_val=1.0, gradient_clip_algorithm=algorithm)
    trainer.fit(module, parity.loader([default_collate(models.rows())] * 2))
    torch.testing.assert_close(parity.whole_weights(module.model), parity.whole_weights(models.model()), atol=0, rtol=0)
    return trainer.precision_plugin.scaler.get_scale(), len(trainer.optimizers[0].state)


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_an_overflow_on_one_rank_skips_the_step_and_lowers_the_scale_on_all(algorithm):
    assert ranks.run(2, overflow_on_rank_one, algorithm) == [(64.0, 0)] * 2


def loaded_in_bf16():
    model = models.model()
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def dtypes_after(precision, **case):
    module = parity.assert_parity(CP, build=loaded_in_bf16, precision=precision, **case)
    return {parameter.dtype for parameter in module.parameters()}, {buffer.dtype for buffer in module.buffers()}


def test_mixed_precision_keeps_updates_that_bf16_weights_would_lose():
    small_steps = partial(torch.optim.SGD, lr=1e-3)
    dtypes = ranks.run(2, dtypes_after, "bf16-mixed", optimizer=small_steps, tolerance=0.1)
    assert dtypes[0] == ({torch.float32}, {torch.float32})


def test_true_bf16_leaves_the_rotary_buffers_in_fp32():
    one_large_step = {"optimizer": partial(torch.optim.SGD, lr=30), "rows": models.rows(2), "tolerance": 0.1}
    assert ranks.run(2, dtypes_after, "bf16-true", **one_large_step)[0] == ({torch.bfloat16}, {torch.float32})


class HalvesGradients(parity.Task):
    def on_before_optimizer_step(self, optimizer):
        self.trainer.precision_plugin.gradient_norms()  # as a monitor would have, before this hook
        for parameter in self.parameters():
            parameter.grad.mul_(0.5)


def clipped_norm():
    module = HalvesGradients(models.model())
    parity.trainer(TP, gradient_clip_val=0.01).fit(module, parity.loader([default_collate(models.rows())]))
    return sum(parameter.grad.full_tensor().square().sum() for parameter in module.parameters()).sqrt().item()


def test_clipping_sees_what_a_hook_did_to_the_gradients():
    assert ranks.run(2, clipped_norm) == pytest.approx([0.01] * 2, rel=1e-3)
