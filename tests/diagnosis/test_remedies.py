import io
import pickle
from fractions import Fraction
from pathlib import Path
from traceback import format_exc

import pytest
import safetensors.torch
import torch
from torch import nn

from lightning_safety.diagnosis.advice import CAUSES, ONLY_A_SUMMARY
from lightning_safety.diagnosis.logs.signatures import signatures_in
from lightning_safety.diagnosis.remedies import REMEDIES
from tests.diagnosis.logs import findings, steps, summary, timeout, traceback
from tests.diagnosis.test_hosts import ECHO, first_finding


def unscale_half_weights():
    layer, scaler = nn.Linear(2, 2).half(), torch.amp.GradScaler("cpu")
    scaler.scale(layer.weight.float().sum()).backward()
    scaler.unscale_(torch.optim.SGD(layer.parameters()))


def backward_twice():
    loss = torch.ones(2, requires_grad=True).exp().sum()
    loss.backward()
    loss.backward()


def load_an_object():
    torch.save(Fraction(1, 2), file := io.BytesIO())
    torch.load(io.BytesIO(file.getvalue()))


def load_another_optimizers_state():
    layer = nn.Linear(2, 2)
    torch.optim.SGD([layer.bias]).load_state_dict(torch.optim.SGD(layer.parameters()).state_dict())


# Mistakes that a CPU can make, so that the libraries word the errors themselves.
MISTAKES = {
    "in fp32": unscale_half_weights,
    "detach()": backward_twice,
    "weights_only=False": load_an_object,
    "same trainable parameters": load_another_optimizers_state,
    "enable_input_require_grads(), or": lambda: torch.ones(()).backward(),
    "under torch.no_grad()": lambda: torch.ones(2, requires_grad=True).add_(1),
    "inference_mode=False": lambda: nn.Linear(2, 2)(torch.inference_mode()(torch.ones)(2)),
    "configure_optimizers": lambda: torch.optim.SGD([]),
    "same shape as input_ids": lambda: nn.functional.cross_entropy(torch.ones(3, 2), torch.ones(2).long()),
    "summon_full_params": lambda: nn.functional.embedding(torch.ones(1).long(), torch.ones(4)),
    "autocast": lambda: nn.Linear(2, 2).bfloat16()(torch.ones(1, 2)),
    "collate_fn": lambda: torch.utils.data.default_collate([torch.ones(2), torch.ones(3)]),
    "data set is empty": lambda: torch.utils.data.DataLoader([], shuffle=True),
    "to_empty": lambda: nn.Linear(2, 2, device="meta").to("cpu"),
    "resize_token_embeddings": lambda: nn.Embedding(3, 2).load_state_dict(nn.Embedding(4, 2).state_dict()),
    "prefix": lambda: nn.Linear(2, 2).load_state_dict(nn.Sequential(nn.Linear(2, 2)).state_dict()),
    "save_model": lambda: safetensors.torch.save(dict.fromkeys("ab", torch.ones(2))),
    "top of a module": lambda: pickle.dumps(lambda: None),
}


@pytest.fixture(scope="module")
def advice(tmp_path_factory):
    """For each failure: the words that its advice must hold, and that advice."""
    lines = Path(__file__).with_name("remedies.txt").read_text(encoding="utf-8").splitlines()[1:]
    logs = [line.replace("\\n", "\n").split(" | ") for line in lines]
    logs = [(words, log if "Error" not in log and "Resources" not in log else traceback(log)) for words, log in logs]
    for words, mistake in MISTAKES.items():
        try:
            mistake()
        except Exception:
            logs.append((words, format_exc()))
    assert len(logs) == len(lines) + len(MISTAKES)
    from_records = [("its folder", first_finding(tmp_path_factory.mktemp("hosts"), ECHO, None).advice)]
    return from_records + [(words, findings(f"{steps(1, 4)}{log}\n")[0].advice) for words, log in logs]


def test_each_failure_gets_its_own_remedy(advice):
    assert [(words, text) for words, text in advice if words not in text] == []


def test_every_remedy_has_a_failure_that_gets_it(advice):
    assert {remedy for remedy in REMEDIES.values() if not any(text.startswith(remedy) for _, text in advice)} == set()


def test_a_remedy_in_a_log_is_no_failure():
    assert [remedy for remedy in {*REMEDIES.values(), ONLY_A_SUMMARY} if signatures_in(remedy)] == []


def test_only_the_launchers_summary_is_called_one():
    assert findings(summary(0, 1))[0].advice == ONLY_A_SUMMARY
    assert findings(traceback("KeyError: 'labels'") + summary(0, 1))[0].advice == CAUSES["exception"][1]


def test_another_ranks_error_does_not_lend_its_remedy():
    log = traceback("KeyError: 'labels'", 0) + traceback("ValueError: Cannot flatten integer dtype tensors", 1)
    assert ["bnb_4bit" in finding.advice for finding in findings(log)] == [False, True]


def test_an_error_that_the_job_outlived_does_not_lend_its_remedy():
    log = traceback("OSError: [Errno 116] Stale file handle") + steps(1, 99) + traceback("KeyError: 'labels'")
    assert findings(log)[0].advice == CAUSES["exception"][1]


def test_the_remedy_follows_the_cause_that_several_ranks_show_together():
    assert findings(timeout(0) + timeout(1, "BROADCAST"))[0].advice == CAUSES["collective_mismatch"][1]
