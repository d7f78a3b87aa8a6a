"""``compile`` with the real compiler, around real collectives, against one plain process."""

import warnings
from functools import partial

import pytest

from tests.support import models, parity, ranks
from tests.support.layouts import CP, RECOMPUTE, SP

CASES = {
    "sequence parallel, in fp32": (SP | RECOMPUTE, models.rows(4, 14, "full"), {}),
    # A second length makes the graph general, and masked rows of 64 must keep clear of cuDNN inside it.
    "context parallel, in bf16": (
        CP | {"activation_checkpointing": "selective"},
        models.rows(2, 40, "left") + models.rows(2, 64, "left"),
        {"precision": "bf16-mixed", "tolerance": 0.1},
    ),
}


def check(options, rows, settings):
    warnings.filterwarnings("error", "compile=True cannot make one graph")
    build = partial(models.model, hidden_size=128, head_dim=32, initializer_range=0.05)
    parity.assert_parity(options | {"compile": True, "fused_loss": True}, build=build, rows=rows, **settings)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_whole_graphs_give_the_update_of_a_plain_process(case):
    ranks.run(2, check, *case, timeout=ranks.TIMEOUT if ranks.ON_GPU else 480)  # C++ is slow to compile
