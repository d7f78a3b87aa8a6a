import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from lightning_safety.measure.gradients import block_of, gradient_norms
from tests.support import ranks

CPU = torch.device("cpu")


def with_gradient(gradient):
    parameter = torch.nn.Parameter(torch.zeros_like(gradient.to_dense() if gradient.is_sparse else gradient))
    parameter.grad = gradient
    return parameter


def test_every_kind_of_gradient_is_measured():
    values = torch.tensor([[3.0, 4.0]])
    gradients = [values.to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)]
    repeated = torch.sparse_coo_tensor([[1, 1]], torch.cat([values, values]) / 2, (3, 2), check_invariants=True)
    gradients += [torch.tensor([3 + 4j]), repeated, torch.tensor(5.0), values.expand(1, 2).t()]
    parameters = {str(index): with_gradient(gradient) for index, gradient in enumerate(gradients)}
    parameters["unused"] = torch.nn.Parameter(torch.ones(2))
    assert gradient_norms(parameters, CPU).squares.tolist() == [25] * len(gradients) + [0]


def test_half_precision_does_not_overflow():
    parameters = {"weight": with_gradient(torch.full((4,), 60000.0, dtype=torch.float16))}
    assert gradient_norms(parameters, CPU).total == 120000


def measure_on_a_mesh():
    dist.init_process_group("gloo")
    mesh, whole = init_device_mesh("cpu", (2, 2)), torch.arange(3.0).expand(1, 3)
    gradients = [
        distribute_tensor(whole, mesh, [Shard(0), Shard(1)]),  # some ranks hold nothing
        distribute_tensor(whole, mesh, [Replicate(), Shard(1)]),
        DTensor.from_local(whole * (3 if mesh.get_local_rank(1) else -2), mesh, [Replicate(), Partial()]),
        whole.clone(),
    ]
    return gradient_norms({str(i): with_gradient(g) for i, g in enumerate(gradients)}, CPU).squares.tolist()


def test_each_element_counts_once_however_it_is_placed():
    assert ranks.run(4, measure_on_a_mesh) == [[5, 5, 5, 5]] * 4


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("model.layers.12.mlp.experts.3.w1.weight", "model.layers.12"),
        ("model._orig_mod.layers.0._fsdp_wrapped_module._checkpoint_wrapped_module.fc1.bias", "model.layers.0"),
        ("resnet.layer1.0.conv1.weight", "resnet.layer1.0"),
        ("0.weight", "0"),
        ("model.lm_head.weight", "model.lm_head"),
        ("temperature", "temperature"),
    ],
)
def test_a_parameter_belongs_to_its_outermost_numbered_module(name, block):
    assert block_of(name) == block
