"""Which rank does what."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topology:
    """One rank's position in the job.

    Ranks are ordered as (replica, data shard, context, tensor), so the ranks that talk most are neighbours. The
    tensor- and context-parallel ranks that work on the same batch are a *model-parallel group*.
    """

    rank: int = 0
    world_size: int = 1
    tensor_size: int = 1
    context_size: int = 1
    replicate_size: int = 1
    expert_size: int = 1

    @property
    def model_parallel_size(self) -> int:
        """How many ranks work on each batch."""
        return self.tensor_size * self.context_size

    @property
    def data_size(self) -> int:
        """How many different batches are worked on at once."""
        return self.world_size // self.model_parallel_size

    @property
    def data_rank(self) -> int:
        return self.rank // self.model_parallel_size

    @property
    def first_in_group(self) -> int:
        """The first rank of this one's model-parallel group, which speaks for their batch."""
        return self.data_rank * self.model_parallel_size
