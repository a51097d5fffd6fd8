from transformers import AutoModelForCausalLM

import hfgpt2
from hfgpt2.models.fast.layers import is_ours
from tests.support.families import build


def test_a_loaded_model_keeps_our_norms_from_mode_to_mode(tmp_path):
    build("llama").save_pretrained(tmp_path)
    model = hfgpt2.optimize(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert is_ours(model.train().model.norm)
    assert is_ours(model.eval().model.norm)
