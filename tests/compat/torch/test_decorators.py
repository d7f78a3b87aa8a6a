import torch

from lightning_safety.compat.torch.decorators import replace_body


def test_a_new_body_reaches_whoever_held_the_function_and_runs_inside_its_decorators():
    @torch.no_grad()
    def double(x):
        return 2 * x

    held = double
    for _ in range(2):
        replace_body(double, lambda body, x: (body(x) + 1, torch.is_grad_enabled()))
    assert held(3) == (7, False)
