"""Each kind of structure is split, and trains as one plain process does. ``benchmarks/architectures.py`` runs all."""

import random

import pytest
import transformers

from tests.support import ranks
from tests.support.architectures import FAMILIES, LAYOUTS, trial

KINDS = {
    "a fused, transposed projection and learned positions": "gpt2",
    "stacked experts and sinks": "gpt_oss",
    "latent attention and shared experts": "deepseek_v3",
    "a parallel block without the attention interface": "gptj",
    "ALiBi": "mpt",
    "state-space layers among attention": "bamba",
}
OTHER_MODELS = {
    "bert": transformers.AutoModelForMaskedLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
    "llava": transformers.AutoModelForImageTextToText,
}


def verdicts(family, layouts, *arguments):
    return [trial(family, layout, *arguments) for layout in layouts]


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_structure_is_exact_when_split(kind):
    if KINDS[kind] not in FAMILIES:
        pytest.skip("this transformers has no such model")
    for verdict, detail in ranks.run(2, verdicts, KINDS[kind], ["tp + sp", "cp"])[0]:
        assert verdict == "exact", detail
        assert float(detail.rstrip("%")) < 60, "a rank holds most of the weights"


def test_a_projection_whose_weight_the_model_reads_itself_stays_whole():
    """BLOOM does so in both closing projections, 38% of the toy's weights. It also passes each branch a residual."""
    assert ranks.run(2, verdicts, "bloom", ["tp + sp", "cp"])[0] == [("exact", "69%"), ("exact", "50%")]


@pytest.mark.parametrize("family", OTHER_MODELS)
def test_a_model_that_is_no_plain_decoder_is_exact_or_refused(family):
    whole, *split = ranks.run(2, verdicts, family, LAYOUTS, OTHER_MODELS[family])[0]
    assert whole[0] == "exact", whole
    assert all(verdict in ("exact", "refused") for verdict, _ in split), split


@pytest.mark.parametrize("family", random.Random(0).sample(FAMILIES, 4))
def test_a_seeded_sample_is_exact_or_refused(family):
    whole, *split = ranks.run(2, verdicts, family, LAYOUTS)[0]
    if whole[0] == "no toy":
        pytest.skip(whole[1])
    assert whole[0] == "exact", whole
    assert all(verdict in ("exact", "refused") for verdict, _ in split), split
