"""The Modelfile in the real Ollama. Each test skips where that is not on the PATH."""

import os
import subprocess

import pytest
import torch

from hfgpt2.data.chat_templates import use_template
from tests.support import chats, llama_cpp, tiny

QUESTION = {"role": "user", "content": 'Is {{ .System }} "text"?'}
# The space is what a model of the plain template writes first.
TURNS = [QUESTION, {"role": "assistant", "content": " It is."}, {"role": "user", "content": "Ça?"}]
SYSTEM = {"role": "system", "content": "Be kind."}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Yield a function that imports an export's folder, and returns one that chats with it."""
    program, home = llama_cpp.program("ollama"), tmp_path_factory.mktemp("ollama")
    port = llama_cpp.free_port()
    own = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    env = own | {"PATH": os.environ["PATH"], "OLLAMA_MAX_LOADED_MODELS": "1"}

    def create(file):
        name, words = file.parents[1].name[-30:].strip("_"), ["-f", file.with_name("Modelfile")]
        subprocess.run([program, "create", name, *words], env=env, check=True, capture_output=True)
        return lambda **body: ask("/api/chat", model=name, stream=False, **body)

    with llama_cpp.serving([program, "serve"], port, "/api/version", home / "log", env) as ask:
        yield create


@pytest.mark.parametrize("name", ["plain", "alpaca", "chatml", "default_system", "quoting"])
def test_ollama_writes_the_prompts_that_the_model_learned(tmp_path, ollama, name):
    own = {"default_system": chats.chatml(), "quoting": chats.gpt2_style(llama_cpp.QUOTING)}
    tokenizer = own[name] if name in own else use_template(tiny.tokenizer(), name).tokenizer
    source = llama_cpp.save(tmp_path / "in", None, tokenizer)
    chat = ollama(llama_cpp.export(source, tmp_path / "out"))
    for messages in ([QUESTION], TURNS, [SYSTEM, *TURNS]):
        reply = chat(messages=messages, _debug_render_only=True, truncate=False)
        wanted = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert reply["_debug_info"]["rendered_template"] == wanted


@pytest.mark.parametrize(
    ("name", "rule"),
    [("gpt2", "gpt-2"), ("llama_3", "llama-bpe"), ("qwen2", "qwen2"), ("qwen3", "qwen2")],
)
def test_ollama_gives_the_same_probabilities(tmp_path, ollama, name, rule):
    tokenizer = use_template(llama_cpp.tokenizer(rule), "chatml").tokenizer
    model = llama_cpp.model(name, vocab_size=len(tokenizer))
    # Ollama would drop a token that is only a part of a character.
    partial = [id_ for id_ in range(len(tokenizer)) if not tokenizer.decode([id_]).isascii()]
    model.lm_head.weight.data[partial] = 0
    source = llama_cpp.save(tmp_path / "in", model, tokenizer)
    chat = ollama(llama_cpp.export(source, tmp_path / "out"))
    ids = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True)["input_ids"]
    options = {"temperature": 0, "num_predict": 8, "num_thread": 1}
    reply = chat(messages=[QUESTION], options=options, logprobs=True)
    assert reply["prompt_eval_count"] == len(ids)
    likeliest = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).max().item()
    assert reply["logprobs"][0]["logprob"] == pytest.approx(likeliest, abs=0.01)
