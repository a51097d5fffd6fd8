"""Exported files in the real llama.cpp. Each test skips where that is not on the PATH."""

import json
import subprocess

import pytest
import torch
from transformers import AutoTokenizer

import hfgpt2
from tests.support import llama_cpp, tiny
from tests.support.llama_cpp import export, save


@pytest.fixture(autouse=True)
def _needs_llama_cpp():
    llama_cpp.program("llama-server")


def assert_same_ids(file, tokenizer):
    with llama_cpp.server(file) as ask:
        for text in llama_cpp.TEXTS:
            ids = ask("/tokenize", content=text, add_special=True)["tokens"]
            assert ids == tokenizer(text)["input_ids"], text
            assert ask("/detokenize", tokens=ids)["content"].endswith(text)


@pytest.mark.parametrize("rule", ["gpt-2", "smollm", "qwen2", "llama-bpe"])
def test_the_same_ids_under_each_rule(tmp_path, rule):
    tokenizer = llama_cpp.tokenizer(rule)
    tokenizer.add_tokens(["<|user|>", "naïve word"])
    assert_same_ids(export(save(tmp_path / "in", None, tokenizer), tmp_path / "out"), tokenizer)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_same_ids_as_a_published_tokenizer(tmp_path, name):
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    assert_same_ids(export(save(tmp_path / "in", None, tokenizer), tmp_path / "out"), tokenizer)


def test_the_same_ids_as_a_tokenizer_of_our_training(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join([tiny.prose(5000), *llama_cpp.TEXTS * 20]))
    hfgpt2.train(
        train_file=tmp_path / "text.txt",
        train_tokenizer=500,
        model_type="gpt2",
        config_overrides="n_layer=1,n_head=2,n_embd=32,n_positions=64",
        max_steps=1,
        do_train=True,
        output_dir=tmp_path / "run",
    )
    file = export(tmp_path / "run", tmp_path / "out")
    assert_same_ids(file, AutoTokenizer.from_pretrained(tmp_path / "run"))


@pytest.mark.parametrize("name", llama_cpp.MODELS)
def test_the_same_greedy_tokens_and_probabilities_in_float32(tmp_path, name, tokenizer):
    model, prompt = llama_cpp.model(name), tokenizer(tiny.prose(90))["input_ids"]
    options = {"n_predict": 20, "temperature": 0, "n_probs": 1, "return_tokens": True}
    with llama_cpp.server(export(save(tmp_path / "in", model), tmp_path / "out")) as ask:
        # The grammar keeps to ASCII, since the server holds back a part of a character.
        answer = ask("/completion", prompt=prompt, grammar="root ::= [ -~]{200}", **options)
    written = answer["tokens"]
    assert len(written) == 20
    scores = model(torch.tensor([prompt + written])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    likeliest = [step["top_logprobs"][0] for step in answer["completion_probabilities"]]
    assert [each["id"] for each in likeliest] == scores.argmax(-1).tolist()
    theirs = torch.tensor([each["logprob"] for each in likeliest])
    # llama.cpp's GELU goes through a float16 table.
    torch.testing.assert_close(theirs, scores.amax(-1), rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    "flags", [("--dtype", "float16"), ("--dtype", "bfloat16"), ("--quantize", "int8")]
)
@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_smaller_types_give_nearly_the_same_probabilities(tmp_path, name, flags, tokenizer):
    model, prompt = llama_cpp.model(name), tokenizer(tiny.prose(90))["input_ids"]
    options = {"n_predict": 1, "n_probs": 10, "grammar": 'root ::= "a"'}
    with llama_cpp.server(export(save(tmp_path / "in", model), tmp_path / "out", *flags)) as ask:
        (step,) = ask("/completion", prompt=prompt, **options)["completion_probabilities"]
    scores = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    for each in step["top_logprobs"]:
        assert each["logprob"] == pytest.approx(scores[each["id"]].item(), abs=0.1)


@pytest.mark.parametrize("template", sorted(p.stem for p in tiny.ROOT.glob("chat_templates/*")))
def test_a_tuned_model_ends_its_turns(tmp_path, template):
    roles = ("user", "assistant") * 2
    texts = ("Tea?", "Green.", "Cake?", "No.")
    chat = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    (tmp_path / "chat.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 2)
    hfgpt2.train(
        model_name_or_path=save(tmp_path / "base", tiny.gpt2(n_positions=256)),
        train_file=tmp_path / "chat.jsonl",
        chat_template=template,
        do_train=True,
        max_steps=80,
        learning_rate=1e-2,
        output_dir=tmp_path / "run",
    )
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run")
    with llama_cpp.server(export(tmp_path / "run", tmp_path / "out")) as ask:
        for asked in (chat[:1], chat[:3], [{"role": "system", "content": " Be brief. "}, chat[0]]):
            prompt = tokenizer.apply_chat_template(
                asked, tokenize=False, add_generation_prompt=True
            )
            assert ask("/apply-template", messages=asked)["prompt"] == prompt
        for turn in (1, 3):
            reply = ask("/v1/chat/completions", messages=chat[:turn], temperature=0, max_tokens=30)
            (choice,) = reply["choices"]
            assert choice["finish_reason"] == "stop"
            assert choice["message"]["content"].strip() == texts[turn]


def test_the_printed_command_runs(tmp_path, capsys):
    llama_cpp.program("llama-completion")
    export(save(tmp_path / "in"), tmp_path / "it's here")
    command = capsys.readouterr().out.splitlines()[-1]
    done = subprocess.run(
        command + " -t 1", shell=True, capture_output=True, check=True, timeout=120
    )
    assert b"Once upon a" in done.stdout
