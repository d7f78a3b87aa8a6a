"""Imported once by the process that ranks are forked from, so that a rank starts in a fraction of a second."""

import gc

import lightning  # noqa: F401
import peft
import s3fs  # noqa: F401
import torch._dynamo
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp  # noqa: F401
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401

import lightning_safety  # noqa: F401
from tests.support.ranks import ON_GPU

if not ON_GPU:  # bitsandbytes would initialise CUDA before the fork
    import peft.tuners.lora.bnb  # noqa: F401

gc.freeze()
