"""Sharding frozen parameters of an integer dtype, which FSDP2 does by itself from torch 2.13."""

from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


@cache
def allow_integer_shards() -> None:
    """Earlier releases make each shard trainable for a moment, and cast it to the compute dtype to gather it."""
    if torch.__version__ >= "2.13":
        return
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    record: Any = _fsdp_param.FSDPParam
    make_shard, choose_dtypes = record._init_sharded_param, record.init_dtype_attrs

    def parameter(data: Tensor, requires_grad: bool = False) -> nn.Parameter:
        return nn.Parameter(data, requires_grad)

    def _init_sharded_param(self: Any, *args: Any, **kwargs: Any) -> None:
        vars(_fsdp_param)["nn"] = SimpleNamespace(Module=nn.Module, Parameter=parameter)
        try:
            make_shard(self, *args, **kwargs)
        finally:
            vars(_fsdp_param)["nn"] = nn

    def init_dtype_attrs(self: Any, policy: Any) -> None:
        choose_dtypes(self, policy)
        if not self.orig_dtype.is_floating_point:
            self.param_dtype = None

    record._init_sharded_param, record.init_dtype_attrs = _init_sharded_param, init_dtype_attrs
