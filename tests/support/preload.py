"""What the fork server of `launch` imports once, for all the ranks that it starts."""

import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"

import torch
import transformers.models.gpt2.modeling_gpt2
import transformers.models.gpt_neo.modeling_gpt_neo  # noqa: F401

import hfgpt2.commands.train
import hfgpt2.reports.charts
import hfgpt2.training.accuracy  # noqa: F401
from hfgpt2.compat.deepspeed_setup import prepare_deepspeed

# A process that has touched CUDA cannot fork.
if not torch.backends.cuda.is_built():
    prepare_deepspeed("cpu")
gc.freeze()
