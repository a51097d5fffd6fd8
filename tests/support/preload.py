"""What the fork server of `launch` imports once, for all the ranks that it starts."""

import gc
import os

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import transformers.models.gpt2.modeling_gpt2
import transformers.models.gpt_neo.modeling_gpt_neo  # noqa: F401

import hfgpt2.commands.train
import hfgpt2.reports.charts
import hfgpt2.tasks.accuracy  # noqa: F401
from hfgpt2.compat.deepspeed_setup import prepare_deepspeed
from hfgpt2.compat.peft_import import import_peft

prepare_deepspeed("cpu")
import_peft()
gc.freeze()
