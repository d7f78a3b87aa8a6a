"""Liger's Triton kernels under every layout, against one plain process that runs without them.

A CPU cannot run the kernels. There Liger's forward of the model is tried alone, with our loss in place of its own.
"""

from functools import partial
from importlib.util import find_spec
from unittest.mock import patch

import pytest

from tests.support import models, parity, ranks
from tests.support.layouts import CP, OFFLOAD, RECOMPUTE, SP, TP

pytestmark = pytest.mark.skipif(not find_spec("liger_kernel"), reason="needs liger-kernel")
FUSED = {"fused_loss": True}
BF16 = {"precision": "bf16-mixed", "tolerance": 0.1}


class WithLiger(parity.Task):
    def configure_model(self):
        from liger_kernel.transformers import apply_liger_kernel_to_llama
        from transformers.models.llama import modeling_llama

        self.patches = patch.dict(vars(modeling_llama))  # undone before the reference is built
        self.patches.start()
        apply_liger_kernel_to_llama(model=self.model, **dict.fromkeys(["rope", "rms_norm", "swiglu"], ranks.ON_GPU))

    def on_fit_end(self):
        self.patches.stop()


def step_without_logits(model, batch):
    output = model(**batch, use_cache=False)
    assert (output.logits is None) == ("forward" in vars(model))  # which the reference has not had replaced
    return output.loss


def check(options, kind, settings):
    build = partial(models.model, hidden_size=64, head_dim=16, tie_word_embeddings=True)
    rows = models.rows(4 * parity.data_ranks(options)[1], 13, kind)
    parity.assert_parity(options, build=build, rows=rows, task=WithLiger, step=step_without_logits, **settings)


CASES = {
    "tensor, sequence and context parallel in bf16": (4, SP | CP, "full", BF16),
    "all of them, recomputed": (4, SP | CP | RECOMPUTE, "packed", {}),
    "all of them, with our loss": (4, SP | CP | FUSED, "right", {}),
    "data parallel with uneven labels, offloaded": (2, OFFLOAD, "right", {}),
    "tensor parallel, recomputed selectively": (2, TP | {"activation_checkpointing": "selective"}, "left", {}),
    "compiled": (2, SP | FUSED | RECOMPUTE | {"compile": True}, "full", {}),
}


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, id=name, marks=() if "fused_loss" in c[1] else pytest.mark.gpu) for name, c in CASES.items()],
)
def test_the_update_is_that_of_a_plain_process(case):
    ranks.run(case[0], check, *case[1:])
