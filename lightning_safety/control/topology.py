"""Which rank does what."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topology:
    """One rank's place in the job.

    Ranks are ordered as (replica, data shard, context, tensor), so the ranks that talk most are neighbours. The
    tensor- and context-parallel ranks that work on the same batch are *peers*, and the first of them is their *leader*.
    """

    rank: int = 0
    world_size: int = 1
    tensor_size: int = 1
    context_size: int = 1
    replicate_size: int = 1

    @property
    def peers(self) -> int:
        """How many ranks work on each batch."""
        return self.tensor_size * self.context_size

    @property
    def data_size(self) -> int:
        """How many different batches are worked on at once."""
        return self.world_size // self.peers

    @property
    def data_rank(self) -> int:
        return self.rank // self.peers

    @property
    def context_rank(self) -> int:
        return self.rank // self.tensor_size % self.context_size

    @property
    def tensor_rank(self) -> int:
        return self.rank % self.tensor_size

    @property
    def leader(self) -> int:
        """The rank that speaks for this rank's batch."""
        return self.data_rank * self.peers

    @property
    def is_leader(self) -> bool:
        return self.rank == self.leader
