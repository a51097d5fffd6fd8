"""Both engines, through the loop that they share, against Transformers and plain loops."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hfgpt2.errors import RunError, UserError
from hfgpt2.inference.generation import Generator, check_decoding, choose_engine
from hfgpt2.inference.native_engine import NativeEngine
from hfgpt2.inference.stock_engine import StockEngine
from hfgpt2.kernels.native.decoding import library
from hfgpt2.settings.commands.generation import DecodingSettings, SamplingSettings
from tests.support import generating, tiny
from tests.support.generating import PROMPTS, stock_ids, write, written_ids

FAMILIES = [generating.gpt2, generating.gpt_neo]


@pytest.fixture(params=["native", "stock"])
def decoding(request):
    """Batches of three, so that the fourth prompt waits its turn."""
    if request.param == "native":
        generating.need_decoder()
    return {"fused_kernels": request.param == "native", "per_device_eval_batch_size": 3}


@pytest.mark.parametrize("make", FAMILIES)
@pytest.mark.parametrize("rules", [{}, {"repetition_penalty": 1.7}, {"no_repeat_ngram_size": 1}])
def test_a_batch_gives_the_greedy_tokens_of_each_prompt_alone(make, rules, decoding):
    model = make()
    engine = choose_engine(model, DecodingSettings(**decoding))
    assert isinstance(engine, NativeEngine) == decoding["fused_kernels"]
    expected = [stock_ids(model, prompt, **rules) for prompt in PROMPTS]
    assert written_ids(model, engine=engine, **rules) == expected


def test_so_does_t5_whatever_its_own_generation_config_says():
    model = generating.t5()
    expected = [stock_ids(model, prompt) for prompt in PROMPTS]
    assert expected[0] != expected[1]
    model.generation_config.update(num_beams=3, repetition_penalty=5.0)
    assert written_ids(model) == expected
    assert model.generation_config.num_beams == 3


def test_rows_end_apart_at_the_end_of_text(decoding):
    model = generating.gpt2(tie_word_embeddings=False)
    with torch.no_grad():  # It takes the place of a token that the first text has.
        model.lm_head.weight[0] = 1.01 * model.lm_head.weight[stock_ids(model, PROMPTS[0])[3]]
    for rules in {}, {"min_new_tokens": 6}:
        expected = [stock_ids(model, prompt, **rules) for prompt in PROMPTS]
        rows = write(model, decoding=decoding, **rules)
        assert [row.ids for row in rows] == expected
        assert not any(tiny.END in row.text for row in rows)
        assert rules or len(set(map(len, expected))) > 1


@pytest.mark.parametrize("make", FAMILIES)
@torch.no_grad()
def test_the_window_slides_and_says_so(make, decoding, tokenizer, caplog):
    model, prompts, expected = make(max_position_embeddings=16), [*PROMPTS, "a"], []
    for prompt in prompts:
        window, new = tokenizer(prompt).input_ids, []
        for _ in range(24):
            window = window[-12:] if len(window) > 16 else window
            new.append(model(torch.tensor([window])).logits[0, -1, 1:].argmax().item() + 1)
            window.append(new[-1])
        expected.append(new)
    lengths = {"max_new_tokens": 24, "min_new_tokens": 24}
    assert written_ids(model, prompts, decoding=decoding, **lengths) == expected
    assert caplog.text.count("16 positions, so the window slid") == 1


@pytest.mark.parametrize("make", FAMILIES)
def test_a_short_prompt_is_not_cut_by_the_padding_that_a_long_one_leaves(make, tokenizer):
    """The long one nearly fills the positions and stops; the short one slides much later."""
    model, prompts = make(max_position_embeddings=24), [PROMPTS[0], "a"]
    assert 16 < len(tokenizer(prompts[0]).input_ids) <= 24
    options = {"decoding": {"fused_kernels": False}, "max_new_tokens": 30, "min_new_tokens": 30}
    long, short = (write(model, [prompt], **options)[0] for prompt in prompts)
    stop = next(long.text[:n] for n in range(1, 9) if long.text[:n] not in short.text)
    together = write(model, prompts, stop_strings=(stop,), **options)
    assert [row.finish for row in together] == ["stop", "length"]
    assert (together[1].ids, together[1].slides) == (short.ids, 1)


def test_the_seed_and_the_prompts_place_decide_a_sample(decoding):
    model, drawing = generating.gpt2(), {"temperature": 1.5, "top_k": 20, "top_p": 0.95}
    alone = {"fused_kernels": False, "per_device_eval_batch_size": 1}
    texts = written_ids(model, decoding=decoding, seed=1, **drawing)
    assert texts == written_ids(model, decoding=alone, seed=1, **drawing)
    assert texts != written_ids(model, decoding=decoding, seed=2, **drawing)
    assert texts[0] != texts[3]


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 0.3, "seed": 1}, {"repetition_penalty": 1.05}, {"stop_strings": ("e",)}],
)
def test_guessing_ahead_changes_no_token(sampling):
    generating.need_decoder()
    model = generating.gpt2(n_positions=48)
    with torch.no_grad():
        model.transformer.wpe.weight *= 0.1  # so that it repeats itself
    texts, steps = [], []
    for guesses in 0, 5:
        engine = choose_engine(model, DecodingSettings(prompt_lookup_num_tokens=guesses))
        settings = SamplingSettings(**{"temperature": 0, "max_new_tokens": 70} | sampling)
        generator = Generator(engine, model, tiny.tokenizer(), settings)
        rows = [generator.start(prompt, number) for number, prompt in enumerate(PROMPTS)]
        generator.run(rows, lambda guesses=guesses: steps.append(guesses))
        texts.append([(row.ids, row.text) for row in rows])
    assert texts[0] == texts[1]
    assert sampling or steps.count(5) < steps.count(0)


@torch.no_grad()
def test_perplexity_counts_each_token_once(decoding, tokenizer):
    model, text = generating.gpt2(), tiny.prose(130)
    ids = tokenizer(text, return_tensors="pt").input_ids[0]
    assert len(ids) > 65
    logits = torch.cat([model(part[None]).logits[0] for part in ids[:-1].split(64)])
    expected = math.exp(torch.nn.functional.cross_entropy(logits, ids[1:]))
    engine = choose_engine(model, DecodingSettings(**decoding))
    actual = Generator(engine, model, tokenizer, SamplingSettings()).perplexity(text)
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1}])
def test_damaged_weights_give_an_error_and_no_text(decoding, sampling):
    model = generating.gpt2()
    model.transformer.h[0].mlp.c_fc.weight.data[3, 4] = math.nan
    for quantize in ("none", "int8")[: 1 + decoding["fused_kernels"]]:
        with pytest.raises(RunError, match="finite"):
            write(model, decoding=decoding | {"quantize": quantize}, **sampling)


def test_without_a_compiler_it_says_why_it_is_slower(monkeypatch, caplog):
    monkeypatch.setattr(library, "obstacle", lambda: "there is no gcc")
    caplog.set_level("INFO", "hfgpt2")
    model, int8 = generating.gpt2(), DecodingSettings(quantize="int8")
    assert written_ids(model, ["a"]) == [stock_ids(model, "a")]
    assert "there is no gcc" in caplog.text
    with pytest.raises(UserError, match=r"--quantize.*no gcc"):
        check_decoding(model.config, int8, model.device, 1)


def test_another_activation_is_left_to_transformers():
    model = generating.gpt2(activation_function="relu")
    assert written_ids(model, PROMPTS[:1]) == [stock_ids(model, PROMPTS[0])]


def test_a_static_cache_gives_the_same_tokens():
    model = generating.gpt2(n_positions=32)
    static = StockEngine(model, batch_size=3, static=True)
    expected = written_ids(model, decoding={"fused_kernels": False}, max_new_tokens=20)
    assert written_ids(model, engine=static, max_new_tokens=20) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("make", [*FAMILIES, generating.t5])
def test_a_card_gives_the_stock_tokens(make):
    model = make().cuda()
    expected = [stock_ids(model, prompt) for prompt in PROMPTS]
    assert ("GPU decoder" in choose_engine(model, DecodingSettings()).name) == (make in FAMILIES)
    assert written_ids(model) == expected
    assert written_ids(model, temperature=1, top_k=1, top_p=0.9) == expected


@pytest.mark.slow
@pytest.mark.pretrained
def test_pretrained_gpt2_gives_the_stock_tokens_and_int8_its_perplexity(pretrained_gpt2):
    generating.need_decoder()
    model = AutoModelForCausalLM.from_pretrained(pretrained_gpt2)
    tokenizer, text = AutoTokenizer.from_pretrained(pretrained_gpt2), tiny.prose(4000)
    settings = SamplingSettings(max_new_tokens=32, temperature=0)
    exact, int8 = (
        Generator(choose_engine(model, DecodingSettings(quantize=q)), model, tokenizer, settings)
        for q in ("none", "int8")
    )
    inputs, row = tokenizer(PROMPTS[0], return_tensors="pt"), exact.start(PROMPTS[0])
    exact.run([row])
    assert row.ids == model.generate(**inputs, max_new_tokens=32)[0, -32:].tolist()

    assert int8.perplexity(text) == pytest.approx(exact.perplexity(text), rel=0.01)


@pytest.mark.slow
@pytest.mark.pretrained
def test_int8_keeps_pretrained_gpt2s_wikitext_perplexity_within_a_hundredth(pretrained_gpt2):
    generating.need_decoder()
    text = tiny.shared_file("wikitext2_test.txt").read_text(encoding="utf-8")[:20_000]
    model = AutoModelForCausalLM.from_pretrained(pretrained_gpt2)
    tokenizer = AutoTokenizer.from_pretrained(pretrained_gpt2)
    stock, int8 = (
        Generator(engine, model, tokenizer, SamplingSettings()).perplexity(text)
        for engine in (
            StockEngine(model, batch_size=1),
            choose_engine(model, DecodingSettings(quantize="int8")),
        )
    )
    assert int8 == pytest.approx(stock, rel=0.01)
