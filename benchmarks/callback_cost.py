"""What all the callbacks together add to a step, measured inside one run.

    python benchmarks/callback_cost.py [--devices 2] [--strategy fsdp2_safe] [--log-every 50]

Steps with and without the callbacks take turns, in one ``fit`` of a small Llama whose batch is sized to a step of about
200 ms. A difference of 1% drowns in the noise of whole steps, so the time outside forward, backward and the optimizer
is compared: from the end of one training step's backward to the start of the next one's forward.
"""

import argparse
import statistics
import tempfile
import time

import lightning as L
import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_safety import safety_callbacks
