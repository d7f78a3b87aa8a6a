"""What the overflow guard adds to an attention call that needs no splitting.

python benchmarks/attention_guard.py
"""

import timeit

import torch
from torch.nn.functional import scaled_dot_product_attention

from lightning_safety.parallel.attention_guard import guard_attention

CALLS = 2000


def microseconds(query: torch.Tensor) -> float:
    return 1e6 * timeit.timeit(lambda: scaled_dot_product_attention(query, query, query), number=CALLS) / CALLS


def main() -> None:
    torch.set_num_threads(1)
    # So small that the time is all the host's, which is all that the guard can add to.
    query = torch.randn(1, 1, 1, 8, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
    bare, guarded = [], []
    for _ in range(20):
        bare.append(microseconds(query))
        guard_attention()
        guarded.append(microseconds(query))
        guard_attention.cache_clear()
    print(f"one call on {query.device}: {min(bare):.1f} microseconds bare, {min(guarded):.1f} guarded")


if __name__ == "__main__":
    main()
