"""Strategy options by their usual short names."""

TP = {"tensor_parallel_size": 2}
CP = {"context_parallel_size": 2}
SP = TP | {"sequence_parallel": True}
RECOMPUTE = {"activation_checkpointing": True}
OFFLOAD = {"cpu_offload": True}
