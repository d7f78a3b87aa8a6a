"""Which of a batch's tokens a module inside a block is working on, for those who count them over the whole job."""

from torch import Tensor

from lightning_safety.distributed.mesh import Mesh
from lightning_safety.parallel.options import Options
from lightning_safety.parallel.runtime.state import ForwardState
from lightning_safety.parallel.transforms.sequence import SequenceSplit


def own_tokens(real: Tensor, seen: int, state: ForwardState | None, mesh: Mesh, options: Options) -> Tensor:
    """Of the ``seen`` tokens that a module has just been given, those that are real and this rank's to count.

    ``real`` marks them in the rows that the model got. Where several ranks see the same token, the first counts it.
    """
    split = SequenceSplit.of(mesh, options)
    if state is not None and state.padding is not None:
        real = state.padding.drop(real)
    if state is None or state.length is None or seen == real.numel():
        return real & (mesh.context.rank == mesh.tensor.rank == 0)
    if seen == (chunk := split.context_chunk(real, 1)).numel():
        return chunk & (mesh.tensor.rank == 0)
    return split.local_chunk(real)
