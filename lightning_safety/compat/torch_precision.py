"""torch's two generations of switches for TF32, which refuse to be mixed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def full_float32() -> Iterator[None]:
    """Have matrix products and convolutions keep all bits of fp32, whatever the user chose for training."""
    with ExitStack() as restore:
        switches: list[tuple[object, str, object]] = [(torch.backends.cudnn, "enabled", False)]
        try:
            chosen = torch.get_float32_matmul_precision()
        except RuntimeError:  # the user has set the newer switches
            switches += [(b.matmul, "fp32_precision", "ieee") for b in (torch.backends.cuda, torch.backends.mkldnn)]
        else:
            if chosen != "highest":
                restore.callback(torch.set_float32_matmul_precision, chosen)
                torch.set_float32_matmul_precision("highest")
        for holder, name, value in switches:
            restore.callback(setattr, holder, name, getattr(holder, name))
            setattr(holder, name, value)
        yield
