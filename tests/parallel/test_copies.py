"""A teacher that is a moving average, as users make and update it, against the same module in one plain process."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from lightning_safety import safety_callbacks
from lightning_safety.distributed.sync_check import RanksOutOfStep
from tests.strategies.stock import runs
from tests.support import lines, models, parity, ranks
from tests.support.layouts import CP, OFFLOAD, RECOMPUTE, SP, TP


def pairs(teacher, student):
    return zip(teacher.parameters(), student.parameters(), strict=True)


def lerp(teacher, student, rate):
    for average, weight in pairs(teacher, student):
        average.lerp_(weight, rate)


def multiply_and_add(teacher, student, rate):
    for average, weight in pairs(teacher, student):
        average.data.mul_(1 - rate).add_(weight.detach().data, alpha=rate)


def assign(teacher, student, rate):
    for average, weight in pairs(teacher, student):
        average.data = (1 - rate) * average.data + rate * weight.data


def foreach(teacher, student, rate):
    averages, weights = ([*model.parameters(), *model.buffers()] for model in (teacher, student))
    torch._foreach_mul_(averages, 1 - rate / 2)
    torch._foreach_add_(averages, weights, alpha=rate / 2)
    torch._foreach_lerp_(averages, weights, rate / 2)
    torch._foreach_copy_(averages, torch._foreach_add(averages, torch._foreach_sub(averages, averages)))


def by_state_dict(teacher, student, rate):
    weights = student.state_dict()
    for name, average in teacher.state_dict().items():
        average.copy_((1 - rate) * average + rate * weights[name])


def load(teacher, student, rate):
    weights = student.state_dict()
    teacher.load_state_dict({name: old.lerp(weights[name], rate) for name, old in teacher.state_dict().items()})


def averaged_model(teacher, student, _):
    teacher.update_parameters(student)


UPDATES = (lerp, multiply_and_add, assign, foreach, by_state_dict, load, averaged_model)


class Distilling(runs.Module):
    def __init__(self, made_in, update, in_step=False, dtype=torch.float32, rate=0.4, **changes):
        super().__init__(**changes)
        self.model.to(dtype)
        self.made_in, self.update, self.in_step, self.rate = made_in, update, in_step, rate
        self.make_teacher("__init__")

    def make_teacher(self, hook):
        if hook == self.made_in and self.update is averaged_model:
            self.teacher = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(0.6), use_buffers=True)
        elif hook == self.made_in:
            self.teacher = copy.deepcopy(self.model).requires_grad_(False).eval()

    def setup(self, stage):
        self.make_teacher("setup")

    def on_fit_start(self):
        self.make_teacher("on_fit_start")

    def training_step(self, batch):
        logits = self.model(batch["input_ids"]).logits
        with torch.no_grad():
            if self.in_step:  # as in MoCo
                self.update(self.teacher, self.model, self.rate)
            target = self.teacher(batch["input_ids"].flip(1)).logits.softmax(-1)
        return -(target * logits.log_softmax(-1)).sum(-1).mean()

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        if not self.in_step:
            self.update(self.teacher, self.model, self.rate)


def distils_as_one_process(options, *arguments, callbacks=(), **keywords):
    ours, plain = Distilling(*arguments, **keywords), Distilling(*arguments, **keywords)
    before = copy.deepcopy(plain.model)
    runs.trainer(options, *callbacks).fit(ours, runs.batches(options))
    runs.trainer(None).fit(plain, runs.batches())
    runs.assert_same(ours.model, plain.model, before)
    runs.assert_same(*(getattr(module.teacher, "module", module.teacher) for module in (ours, plain)), before)
    assert all(2 * p.to_local().numel() == p.numel() for p in ours.teacher.parameters() if p.ndim == 2)
    return ours, plain


def keeps_small_updates_under_mixed_precision():
    with lines.warned_of("rounded away") as warnings:
        module = Distilling("__init__", lerp, dtype=torch.bfloat16, rate=1e-3)
        module.ref_model = copy.deepcopy(module.teacher)
        before = parity.whole_weights(module.model)["lm_head.weight"].float()
        runs.trainer({}, precision="bf16-mixed").fit(module, runs.batches({}, 1))
    teacher, student = (parity.whole_weights(model)["lm_head.weight"] for model in (module.teacher, module.model))
    assert (teacher != before).float().mean() > 0.9
    torch.testing.assert_close(teacher, before.lerp(student, 1e-3), rtol=1e-6, atol=0)
    assert {weight.dtype for weight in module.ref_model.parameters()} == {torch.bfloat16}
    assert not warnings


def warns_of_an_average_that_is_not_recognised():
    module = Distilling("__init__", lambda teacher, *_: teacher.lm_head.weight.data.mul_(0.999), dtype=torch.bfloat16)
    module.teacher.model.layers = module.teacher.model.layers[:1]
    with lines.warned_of("teacher.lm_head.weight is written to") as warnings:
        runs.trainer({}, precision="bf16-mixed").fit(module, runs.batches({}))
    assert len(warnings) == (lines.rank() == 0)


def refuses_to_average_rounded_copies():
    kept = {"reshard_after_forward": False}
    for update in (multiply_and_add, assign):
        module = Distilling("__init__", update, in_step=True)
        with pytest.raises(RuntimeError, match=r"rounded to torch\.bfloat16"):
            runs.trainer(kept, precision="bf16-mixed").fit(module, runs.batches(kept, 1))
    distils_as_one_process(kept, "__init__", multiply_and_add, in_step=True)


@torch.no_grad()
def keeps_packed_documents_apart(teacher, plain):
    tokens, positions = torch.arange(3, 15, device=ranks.DEVICE)[None], torch.arange(12, device=ranks.DEVICE)[None] % 6
    wanted = plain(tokens.view(2, 6).cpu()).logits.view(1, 12, -1)
    for model in (teacher, copy.deepcopy(teacher)):
        torch.testing.assert_close(model(tokens, position_ids=positions).logits.cpu(), wanted, atol=1e-4, rtol=1e-4)


def teachers():
    distils_as_one_process(TP, "__init__", foreach)
    ours, plain = distils_as_one_process(SP, "on_fit_start", averaged_model, tie_word_embeddings=True)
    keeps_packed_documents_apart(ours.teacher, plain.teacher)
    keeps_small_updates_under_mixed_precision()
    warns_of_an_average_that_is_not_recognised()
    refuses_to_average_rounded_copies()


@pytest.mark.slow
def test_a_teacher_follows_its_student_as_in_one_process():
    ranks.run(2, teachers)


def every_update(options, made_in):
    for index, update in enumerate(UPDATES):
        distils_as_one_process(options, made_in, update, in_step=index % 2 == (made_in == "setup"))


@pytest.mark.slow
@pytest.mark.parametrize("made_in", ["setup", "on_fit_start"])
@pytest.mark.parametrize("options", [{}, TP], ids=["dp", "tp"])
def test_each_way_to_write_the_update(options, made_in):
    ranks.run(2, every_update, options, made_in)


def resumes_with_a_late_teacher():
    path, plain = runs.shared_folder("late") / "first.ckpt", Distilling("on_fit_start", lerp)
    (first := runs.trainer({})).fit(Distilling("on_fit_start", lerp), runs.batches({}))
    first.save_checkpoint(path)
    runs.trainer(TP, max_epochs=2).fit(ours := Distilling("on_fit_start", lerp), runs.batches(TP), ckpt_path=path)
    runs.trainer(None, max_epochs=2).fit(plain, runs.batches())
    runs.assert_same(ours.teacher, plain.teacher)


def copies_a_wrapped_model():
    module, tokens = runs.Module(), models.rows(1, 4, "full")[0]["input_ids"][None]
    module.model = get_peft_model(module.model, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    runs.trainer(TP).fit(module, runs.batches(TP, 1))
    twin, tokens = copy.deepcopy(module.model), tokens.to(module.device)
    assert list(twin.state_dict()) == list(module.model.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(twin(tokens).logits, module.model(tokens).logits)


def late_copies():
    ours, plain = distils_as_one_process(CP | RECOMPUTE | OFFLOAD, "on_fit_start", lerp, callbacks=safety_callbacks())
    prompt, second = models.rows(1, 4, "full")[0]["input_ids"][None], copy.deepcopy(ours.teacher)
    for weight in ours.teacher.parameters():
        weight.data.zero_()
    expected = plain.teacher.generate(prompt, max_new_tokens=4, do_sample=False)
    assert second.generate(prompt.to(ours.device), max_new_tokens=4, do_sample=False).tolist() == expected.tolist()

    with pytest.raises(RuntimeError, match="such a copy cannot be trained"):
        copy.deepcopy(ours.model)(prompt.to(ours.device)).logits.sum().backward()
    uneven = Distilling("on_fit_start", lambda teacher, *_: lines.rank() and teacher(prompt.to(teacher.device)))
    with pytest.raises(RanksOutOfStep, match="called equally often" if lines.rank() else "out of step"):
        runs.trainer({}).fit(uneven, runs.batches({}))
    resumes_with_a_late_teacher()
    copies_a_wrapped_model()
    for made_in in ("__init__", "on_fit_start"):
        distils_as_one_process({"reshard_after_forward": False}, made_in, lerp)


@pytest.mark.slow
def test_a_copy_of_the_sharded_model_is_a_model_of_its_own():
    ranks.run(2, late_copies)
