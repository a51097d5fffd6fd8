"""Beam search gives the texts of Transformers' own, on each engine."""

import pytest
import torch

from hfgpt2.errors import UserError
from hfgpt2.inference.generation import Generator, choose_engine
from hfgpt2.settings.commands.generation import DecodingSettings, SamplingSettings, check_beams
from tests.support import generating, tiny
from tests.support.generating import PROMPTS


@torch.no_grad()
def soon_ending(model):
    """So that beams end at different lengths, and the length penalty has something to decide."""
    hidden = model.base_model(torch.arange(64)[None]).last_hidden_state[0].mean(0)
    model.lm_head.weight[0] = 2.6 * hidden / hidden.dot(hidden)
    return model


def searched(model, prompts, copies, fused_kernels=True, **flags):
    decoding = DecodingSettings(fused_kernels=fused_kernels, per_device_eval_batch_size=2)
    sampling = SamplingSettings(max_new_tokens=10, **flags)
    generator = Generator(choose_engine(model, decoding), model, tiny.tokenizer(), sampling)
    rows = [generator.start(text, n, c) for n, text in enumerate(prompts) for c in range(copies)]
    generator.run(rows)
    return rows


def stock_texts(model, prompts, copies, **flags):
    tokenizer, texts = tiny.tokenizer(), []
    for prompt in prompts:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        options = {"max_new_tokens": 10, "num_return_sequences": copies, "pad_token_id": 0}
        written = model.generate(ids, attention_mask=torch.ones_like(ids), **options | flags)
        start = 1 if model.config.is_encoder_decoder else ids.shape[1]
        texts += tokenizer.batch_decode(written[:, start:], skip_special_tokens=True)
    return texts


@pytest.mark.parametrize("fused_kernels", [True, False])
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"length_penalty": 0.0},
        {"length_penalty": 2.0, "early_stopping": True},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3, "min_new_tokens": 3},
    ],
)
def test_the_ranked_texts_are_transformers(fused_kernels, flags):
    if fused_kernels:
        generating.need_decoder()
    model = soon_ending(generating.gpt2())
    rows = searched(model, PROMPTS, 3, fused_kernels, num_beams=4, **flags)
    assert [row.text for row in rows] == stock_texts(model, PROMPTS, 3, num_beams=4, **flags)
    assert "length_penalty" not in flags or "end" in {row.finish for row in rows}


@pytest.mark.parametrize("make", [generating.gpt_neo, generating.t5])
def test_other_families(make):
    rows = searched(model := make(), PROMPTS, 2, num_beams=3)
    assert [row.text for row in rows] == stock_texts(model, PROMPTS, 2, num_beams=3)


def test_a_stop_string_ends_a_beam_alike_on_both_engines():
    model = generating.gpt2()
    stop = searched(model, ["a"], 1, num_beams=3)[0].text[-3:]
    ours, stock = (
        searched(model, PROMPTS, 3, fused, num_beams=3, stop_strings=(stop,), length_penalty=0)
        for fused in (True, False)
    )
    assert [row.text for row in ours] == [row.text for row in stock]
    assert "stop" in {row.finish for row in ours} and not any(stop in row.text for row in ours)


def test_a_long_prompt_keeps_its_end_and_says_so(caplog):
    model, text = generating.gpt2(), tiny.prose(400)
    ids = torch.tensor([tiny.tokenizer()(text).input_ids[-55:]])
    expected = model.generate(ids, num_beams=2, max_new_tokens=10, pad_token_id=0)[0, 55:]
    assert searched(model, [text], 1, num_beams=2)[0].ids == expected.tolist()
    assert "last 55 tokens" in caplog.text


@pytest.mark.parametrize(
    ("flags", "guesses", "phrase"),
    [
        ({"num_beams": 4, "top_p": 0.9}, 0, "draws nothing at random"),
        ({"length_penalty": 2}, 0, "Add --num_beams"),
        ({"num_beams": 2}, 0, "2 beams cannot give 3 texts"),
        ({"num_beams": 4}, 2, "cannot guess ahead"),
    ],
)
def test_flags_that_contradict_it_are_refused(flags, guesses, phrase):
    with pytest.raises(UserError, match=phrase):
        check_beams(
            SamplingSettings(**flags), DecodingSettings(prompt_lookup_num_tokens=guesses), 3
        )
