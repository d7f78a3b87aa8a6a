"""Each kind of structure is split, and trains as one plain process does. ``benchmarks/architectures.py`` runs all."""

import random
import re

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
# A sequence is split only in a model with one stack of layers.
OTHER_MODELS = {
    "bert": (transformers.AutoModelForMaskedLM, "exact"),
    "t5": (transformers.AutoModelForSeq2SeqLM, "refused"),
    "llava": (transformers.AutoModelForImageTextToText, "refused"),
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
def test_a_model_that_is_no_plain_decoder_has_its_known_verdict(family):
    auto, when_split = OTHER_MODELS[family]
    found = ranks.run(2, verdicts, family, LAYOUTS, auto)[0]
    assert [verdict for verdict, _ in found] == ["exact", when_split, when_split], found
    assert all("more than one stack" in detail for verdict, detail in found if verdict == "refused"), found


@pytest.mark.slow
def test_a_seeded_sample_has_the_verdicts_of_the_manual():
    """Another release of transformers may refuse other splits, but neither gets one wrong nor refuses them all."""
    page = (ranks.ROOT / "docs/architectures.md").read_text()
    rows = re.findall(r"^\| `(\S+)` \| (.*) \|$", page, re.MULTILINE)
    manual = {family: [cell.partition(" (")[0] for cell in cells.split(" | ")] for family, cells in rows}
    sample = random.Random(0).sample([family for family in FAMILIES if family in manual], 4)
    found = {family: [verdict for verdict, _ in ranks.run(2, verdicts, family, LAYOUTS)[0]] for family in sample}
    if f"With transformers {transformers.__version__}," in page:
        assert found == {family: manual[family] for family in sample}
    built = [each for each in found.values() if each[0] != "no toy"]
    assert {each[0] for each in built} == {"exact"}, found
    assert {"exact"} <= {verdict for each in built for verdict in each[1:]} <= {"exact", "refused"}, found
