"""Split over real processes, each model computes what it does whole."""

import json
import sys
from functools import partial

import pytest
import torch
import transformers
from transformers import BertConfig, BloomConfig, LlamaConfig, MegatronBertConfig, T5Config

from hfgpt2.errors import UserError
from hfgpt2.models.serving import find_served, load_served, serving_ranks
from hfgpt2.models.tensor_slices import check_splittable
from hfgpt2.settings.commands.serving import ServingSettings
from hfgpt2.settings.model import ModelSettings
from tests.support import families, launch, tiny

CAUSAL, LABELS, SEQ2SEQ = (
    f"AutoModelFor{name}" for name in ("CausalLM", "SequenceClassification", "Seq2SeqLM")
)
# The inner widths are odd, so that their slices differ in size.
BERT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
BERT |= {"intermediate_size": 65, "vocab_size": tiny.VOCAB}
T5 = {"d_model": 32, "d_kv": 6, "d_ff": 65, "num_layers": 2, "num_heads": 4}
T5 |= {"vocab_size": tiny.VOCAB, "decoder_start_token_id": 0}


def wide(name):
    """Grouped heads, enough for four slices."""
    is_grouped = families.LISTED[name][1].get("num_key_value_heads", 1) > 1
    return {"num_attention_heads": 8, "num_key_value_heads": 4} if is_grouped else {}


def cases():
    return {
        "gpt2": (CAUSAL, tiny.gpt2(n_head=4, n_embd=64).config),
        "gpt2-labels": (LABELS, tiny.gpt2(n_head=4, pad_token_id=0).config),
        "gpt-neo": (CAUSAL, tiny.gpt_neo(num_heads=4).config),
        **{name: (CAUSAL, families.build(name, **wide(name)).config) for name in families.LISTED},
        "t5": (SEQ2SEQ, T5Config(**T5)),
        "t5-gated": (SEQ2SEQ, T5Config(**T5, feed_forward_proj="gated-gelu")),
        "bert": (LABELS, BertConfig(**BERT)),
        "megatron-bert": (LABELS, MegatronBertConfig(**BERT)),
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("models")
    for name, (auto, config) in cases().items():
        model = getattr(transformers, auto).from_config(config)
        for weight in model.parameters():  # biases too, which start as zeros
            weight.data.add_(torch.randn_like(weight), alpha=0.1)
        model.to(torch.bfloat16 if name == "gpt-neo" else torch.float32).save_pretrained(
            folder / name
        )
        tokenizer.save_pretrained(folder / name)
    return folder


def block_bytes(model):
    """What the storages hold: a slice that is only a view would keep the whole weight."""
    return sum(
        weight.untyped_storage().nbytes() if hasattr(weight, "gather_params") else weight.nbytes
        for name, weight in model.named_parameters()
        if weight.ndim == 2 and any(part.isdigit() for part in name.split("."))
    )


@torch.no_grad()
def outputs(model, auto, seed):
    ids = torch.randint(1, tiny.VOCAB, (2, 12), generator=torch.Generator().manual_seed(seed))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    inputs["attention_mask"][0, :3] = 0
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    more = {"decoder_input_ids": inputs["input_ids"]} if auto == SEQ2SEQ else {}
    logits = model(**inputs, **more).logits
    if auto == LABELS:
        return logits.cpu(), []
    text = model.generate(**inputs, max_new_tokens=6, do_sample=False, pad_token_id=0)
    return logits[:, 3:].cpu(), text.tolist()


def compare_in_rank(folder, slices):
    serving, found = ServingSettings(mp_size=slices), {}
    with serving_ranks(serving) as ranks:
        for name, (auto, _) in cases().items():
            auto_class = getattr(transformers, auto)
            whole = auto_class.from_pretrained(folder / name, dtype=torch.float32)
            served = find_served(ModelSettings(str(folder / name)))
            split = load_served(served, serving, ranks, auto_class)
            (logits, text), expected = (outputs(m, auto, ranks.replica) for m in (split, whole))
            torch.testing.assert_close(logits, expected[0], atol=1e-4, rtol=1e-4)
            assert text == expected[1], name
            found[name] = block_bytes(split) / block_bytes(whole)
    if ranks.is_first:
        print(json.dumps(found), flush=True)
    sys.exit(0)


def on_the_cpu(folder, slices):
    return launch.run(ranks=4, before=partial(compare_in_rank, folder, slices))


def on_cards(folder, slices):
    """Forked ranks have loaded DeepSpeed for the CPU."""
    if torch.cuda.device_count() < slices:
        pytest.skip(f"needs {slices} cards")
    code = f"import {__name__} as t, pathlib; t.compare_in_rank(pathlib.Path('{folder}'), {slices})"
    start = ["torch.distributed.run", "--master_port", launch.free_port(), "--no-python"]
    start += ["--nproc_per_node", slices]
    return launch.run_command(sys.executable, "-m", *start, sys.executable, "-c", code, gpu=True)


@pytest.mark.parametrize(
    ("run", "slices"),
    [
        (on_the_cpu, 2),
        pytest.param(on_the_cpu, 4, marks=pytest.mark.slow),
        pytest.param(on_cards, 2, marks=pytest.mark.gpu),
    ],
)
def test_outputs_equal_the_whole_models_on_a_share_of_the_weights(saved, run, slices):
    done = run(saved, slices).ok()
    shares = json.loads(done.stdout)
    for name in ("gemma3", "bigcode"):  # every rank keeps their one head of keys and values
        assert 1 / slices < shares.pop(name) < 1 / slices + 0.1
    assert shares == pytest.approx(dict.fromkeys(shares, 1 / slices), abs=0.02)
    assert len(shares) == len(cases()) - 2


def test_heads_that_do_not_divide_are_refused():
    with pytest.raises(UserError, match=r"4 attention heads do not divide among 3 .* 1, 2, 4\."):
        check_splittable(T5Config(**T5), 3)


def test_a_model_with_no_known_layout_is_refused():
    with pytest.raises(UserError, match="a bloom cannot be split"):
        check_splittable(BloomConfig(), 2)
    with pytest.raises(UserError, match="3 heads of keys and values do not divide"):
        check_splittable(
            LlamaConfig(hidden_size=96, num_attention_heads=6, num_key_value_heads=3), 2
        )
    with pytest.raises(UserError, match="a gpt2 with cross-attention cannot be split"):
        check_splittable(tiny.gpt2(add_cross_attention=True).config, 2)
    check_splittable(BloomConfig(), 1)


def test_a_launch_of_another_size_is_refused():
    with pytest.raises(UserError, match="multiple of 2 ranks, and this launch has 1"):
        serving_ranks(ServingSettings(mp_size=2)).__enter__()
