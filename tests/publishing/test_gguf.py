"""GGUF export, read back by the `gguf` package and by Transformers."""

import errno
import json
import shlex

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    GPT2ForSequenceClassification,
)

from hfgpt2.commands.export import main
from hfgpt2.data.chat_templates import use_template
from hfgpt2.data.conversations import Message
from hfgpt2.errors import RunError, UserError
from hfgpt2.publishing.gguf import tensors
from tests.support import adapters, chats, llama_cpp, saved, tiny, zero_ranks
from tests.support.hub import LoopbackHub
from tests.support.llama_cpp import export, save

IDS = torch.arange(1, 41)[None]


def header(file):
    fields = gguf.GGUFReader(file).fields
    return {key.removeprefix("tokenizer.ggml."): field.contents() for key, field in fields.items()}


def stored(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def values(tensor):
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def assert_same_logits(file, model):
    config, found = AutoConfig.from_pretrained(file.parent, gguf_file=file.name), header(file)
    # Transformers overlooks these two.
    config.max_position_embeddings = found[f"{config.model_type}.context_length"]
    if config.model_type == "qwen3":
        config.head_dim = found["qwen3.attention.key_length"]
    loaded = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, config=config)
    torch.testing.assert_close(loaded(IDS).logits, model.eval()(IDS).logits, rtol=0, atol=1e-5)


def assert_refused(source, message, *flags):
    with pytest.raises(UserError, match=message):
        export(source, source.parent / "refused", *flags)
    assert not (source.parent / "refused").exists()


def with_tokenizer(tmp_path, tokenizer):
    return export(save(tmp_path / "in", None, tokenizer), tmp_path / "out")


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen2", "qwen3"])
def test_transformers_reads_the_same_model_back(tmp_path, monkeypatch, name):
    monkeypatch.setattr(tensors, "_VALUES_AT_ONCE", 500)
    model = llama_cpp.model(name)
    file = export(save(tmp_path / "in", model), tmp_path / "out")
    assert ("output.weight" in stored(file)) != model.config.tie_word_embeddings
    assert_same_logits(file, model)


def test_an_adapter_is_merged(tmp_path):
    base = save(tmp_path / "base")
    adapted = adapters.save_random(base, tmp_path / "adapter")
    file = export(tmp_path / "adapter", tmp_path / "out")
    assert sorted(path.name for path in file.parent.iterdir()) == ["Modelfile", "model.gguf"]
    assert_same_logits(file, adapted)


def test_an_adapters_new_tokens_get_rows(tmp_path):
    adapters.save_random(save(tmp_path / "base"), adapter := tmp_path / "adapter")
    use_template(tiny.tokenizer(), "chatml").tokenizer.save_pretrained(adapter)
    main([str(adapter), "--output_dir", str(tmp_path / "merged")])
    file = export(adapter, tmp_path / "out")
    assert header(file)["eot_token_id"] == tiny.VOCAB + 1
    assert_same_logits(file, AutoModelForCausalLM.from_pretrained(tmp_path / "merged"))


@pytest.mark.slow
def test_a_bare_zero3_checkpoint_gives_its_master_weights(tmp_path, model_dir):
    folder, model = zero_ranks.results(), tiny.gpt2(n_embd=15, n_head=3)
    model.config.to_json_file(tmp_path / "config.json")
    model.load_state_dict(torch.load(folder / "stage3.pt"), strict=False)
    flags = ("--config_name", tmp_path / "config.json", "--tokenizer_name", model_dir)
    assert_same_logits(export(folder / "stage3", tmp_path / "out", *flags), model)


def test_an_unfinished_run_gives_its_checkpoint(tmp_path):
    saved.checkpoint(saved.model_folder(tmp_path / "run", 77, "running"), 3)
    assert_same_logits(export(tmp_path / "run", tmp_path / "out"), saved.model(3))


def test_biases_are_reordered_with_their_rows(tmp_path):
    model = llama_cpp.model("llama_biased")
    file = export(save(tmp_path / "in", model), tmp_path / "out")
    keys, found = model.model.layers[1].self_attn.k_proj, stored(file)
    order = [16 * head + at + half for head in (0, 1) for at in range(8) for half in (0, 8)]
    assert torch.equal(values(found["blk.1.attn_k.bias"]), keys.bias[order])
    assert torch.equal(values(found["blk.1.attn_k.weight"]), keys.weight[order])
    assert header(file)["llama.attention.key_length"] == 16


def test_scaled_rotations_are_described(tmp_path):
    files = {
        name: export(save(tmp_path / name, llama_cpp.model(name)), tmp_path / f"{name}-out")
        for name in ("llama_linear", "llama_yarn", "llama_3")
    }
    for name in ("linear", "yarn"):
        found = header(files[f"llama_{name}"])
        assert (found["llama.rope.scaling.type"], found["llama.rope.scaling.factor"]) == (name, 4)
    assert found["llama.rope.scaling.original_context_length"] == 32
    plain = 500 ** -(torch.arange(0, 8, 2) / 8)
    divisors = values(stored(files["llama_3"])["rope_freqs.weight"])
    torch.testing.assert_close(
        plain / divisors, llama_cpp.model("llama_3").model.rotary_emb.inv_freq
    )


@pytest.mark.parametrize(
    ("flags", "kind", "error"),
    [("--dtype float16", "F16", 2**-11), ("", "BF16", 0), ("--quantize int8", "Q8_0", 1 / 230)],
)
def test_only_matrices_take_the_smaller_type(tmp_path, flags, kind, error):
    model = llama_cpp.model("gpt2").to(torch.float32 if flags else torch.bfloat16)
    file = export(save(tmp_path / "in", model), tmp_path / "out", *flags.split())
    found = stored(file)
    for name, tensor in found.items():
        is_matrix = len(tensor.shape) == 2 and name != "position_embd.weight"
        own = "F16" if (name, kind) == ("token_embd.weight", "Q8_0") else kind
        assert tensor.tensor_type.name == (own if is_matrix else "F32")
    assert header(file)["general.file_type"] == gguf.LlamaFileType[f"MOSTLY_{kind}"]
    wanted = model.transformer.h[1].mlp.c_proj.weight.T.float()
    assert (
        values(found["blk.1.ffn_down.weight"]) - wanted
    ).abs().max() <= error * wanted.abs().max()


@pytest.mark.parametrize(
    ("family", "tied", "in_float16"),
    [("gpt2", False, ["output.weight"]), ("llama", True, []), ("llama", False, [])],
)
def test_int8_spares_the_head_of_gpt2_alone(tmp_path, family, tied, in_float16):
    source = save(tmp_path / "in", llama_cpp.model(family, tie_word_embeddings=tied))
    found = stored(export(source, tmp_path / "out", "--quantize", "int8"))
    assert [name for name, own in found.items() if own.tensor_type.name == "F16"] == in_float16


def test_a_width_that_int8_cannot_hold_is_refused(tmp_path):
    source = save(tmp_path / "in", llama_cpp.model("gpt2", n_inner=40))
    assert_refused(source, "ffn_down.weight is 40 wide. Use --dtype float16", "--quantize", "int8")
    assert header(export(source, tmp_path / "out"))["gpt2.feed_forward_length"] == 40


_YARN = llama_cpp.MODELS["llama_yarn"]["rope_parameters"]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"activation_function": "gelu"}, "activation_function is 'gelu'"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights is False"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("llama", {"hidden_act": "gelu", "is_causal": False}, "hidden_act.*; and is_causal"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ("llama", {"rope_parameters": _YARN | {"rope_type": "dynamic"}}, "rope_type is 'dynamic'"),
        ("llama", {"rope_parameters": _YARN | {"beta_fast": 16.0}}, "beta_fast"),
        ("llama", {"rope_parameters": _YARN | {"attention_factor": 1.0}}, "attention_factor"),
        ("llama", {"rope_parameters": _YARN | {"partial_rotary_factor": 0.5}}, "partial_rotary"),
        ("qwen2", llama_cpp.MODELS["llama_3"], "rope_type is 'llama3'"),
        ("qwen2", {"head_dim": 16}, "head_dim is 16"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
            | {"layer_types": None},
            "sliding_window is 8",
        ),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
    ],
)
def test_an_option_that_llama_cpp_computes_differently_is_refused(tmp_path, name, changes, message):
    config = save(tmp_path / "in", llama_cpp.model(name)) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    assert_refused(tmp_path / "in", f"{message}.*transformers serve")


def test_other_models_are_refused(tmp_path):
    assert_refused(save(tmp_path / "neo", tiny.gpt_neo()), "gpt_neo.*GPT-2, Llama, Qwen2, Qwen3")
    classifier = GPT2ForSequenceClassification(tiny.gpt2().config)
    assert_refused(save(tmp_path / "classifier", classifier), "classifier")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--output_format gguf --push_to_hub", "Add --output_dir"),
        ("--output_dir out --quantize int8", "Add --output_format gguf"),
        ("--output_dir out --output_format gguf --quantize int8 --dtype float16", "Leave one out"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(words, message):
    with pytest.raises(UserError, match=message):
        main(["model", *words.split()])


@pytest.mark.parametrize("rule", ["gpt-2", "smollm", "qwen2", "llama-bpe"])
def test_a_tokenizer_is_known_by_its_structure(tmp_path, rule, caplog):
    tokenizer = llama_cpp.tokenizer(rule)
    found = header(with_tokenizer(tmp_path, tokenizer))
    assert found["pre"] == rule
    assert found["tokens"] == tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    assert [merge.split(" ") for merge in found["merges"]] == merges
    assert [found["bos_token_id"]] * found["add_bos_token"] == tokenizer("")["input_ids"]
    assert not found["add_eos_token"]
    assert ("NFC" in caplog.text) == (rule == "qwen2")


def test_added_tokens_and_spare_rows_are_marked(tmp_path, caplog):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["naïve word", "wordy and long"])
    source = save(tmp_path / "in", llama_cpp.model("gpt2", vocab_size=305), tokenizer)
    found = header(export(source, tmp_path / "out"))
    kinds = [gguf.TokenType(kind).name for kind in found["token_type"]]
    assert kinds == ["CONTROL", *["NORMAL"] * 300, *["USER_DEFINED"] * 2, *["UNUSED"] * 2]
    assert found["tokens"][301] == "naïve word" and len(set(found["tokens"])) == 305
    assert "overlap in 'naïve wordy and long'" in caplog.text


@pytest.mark.parametrize(
    ("part", "value", "message"),
    [
        ("normalizer", normalizers.Lowercase(), r"normalizer \(Lowercase\)"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "add_prefix_space"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(False, use_regex=False), "splits text in"),
        ("pre_tokenizer", pre_tokenizers.Whitespace(), r"pre-tokenizer \(Whitespace\)"),
        (
            "post_processor",
            processors.TemplateProcessing("a a $A", None, [("a", 5)]),
            "more than a start",
        ),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_not_follow_is_refused(tmp_path, part, value, message):
    tokenizer = tiny.tokenizer()
    setattr(tokenizer.backend_tokenizer, part, value)
    tokenizer.add_prefix_space = message == "add_prefix_space"
    assert_refused(save(tmp_path / "in", None, tokenizer), message)


def test_sentencepiece_and_tokens_that_take_spaces_are_refused(tmp_path):
    assert_refused(save(tmp_path / "a", None, chats.sentencepiece_style()), "SentencePiece")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([AddedToken("<mask>", lstrip=True)])
    assert_refused(save(tmp_path / "b", None, tokenizer), "'<mask>' sets lstrip")


def test_every_stop_token_is_written(tmp_path, caplog):
    tokenizer = chats.chatml()
    tokenizer.add_tokens(["<|done|>", '<|"|>'], special_tokens=True)
    *_, end_of_turn, done, quoted = range(len(tokenizer))
    source = save(tmp_path / "in", None, tokenizer)
    GenerationConfig(eos_token_id=[done, 0, quoted]).save_pretrained(source)
    found = header(export(source, tmp_path / "out"))
    assert [found[f"{end}_token_id"] for end in ("eos", "eot", "eom")] == [0, end_of_turn, done]
    assert found["eos_token_ids"] == [0, end_of_turn, done, quoted]
    assert found["tokenizer.chat_template"] == chats.CHATML
    assert """run on past '<|"|>'""" in caplog.text
    stops = [f'PARAMETER stop "{word}"' for word in (tiny.END, "<|im_end|>", "<|done|>")]
    assert (tmp_path / "out" / "Modelfile").read_text().splitlines()[-3:] == stops


def test_a_template_keeps_the_tokens_that_only_transformers_names(tmp_path):
    tokenizer = llama_cpp.tokenizer("gpt-2")
    tokenizer.pad_token = "<s>"
    tokenizer.chat_template = "{{ bos_token }}{{ pad_token }}" + chats.NO_END
    template = header(with_tokenizer(tmp_path, tokenizer))["tokenizer.chat_template"]
    other, chat = tiny.tokenizer(), [{"role": "user", "content": "Hi"}]
    assert (
        other.apply_chat_template(chat, chat_template=template, tokenize=False) == "<s>user: Hi\n"
    )


def test_the_modelfile_follows_the_chat_template(tmp_path):
    tokenizer = llama_cpp.tokenizer("llama-bpe")
    assert (
        use_template(tokenizer, "plain").prompt_text([Message("user", "Hi")]).startswith("<s>User")
    )
    assert with_tokenizer(tmp_path, tokenizer).with_name("Modelfile").read_text() == PLAIN


PLAIN = r'''FROM ./model.gguf
TEMPLATE """{{ $answered := false }}
{{- if .System }}{{ "System: " }}{{ .System }}{{ "\nUser: " }}
{{- else }}{{ "User: " }}
{{- end }}
{{- range .Messages }}
{{- if eq .Role "user" }}
{{- if $answered }}{{ "<|endoftext|>\nUser: " }}{{ end }}{{ .Content }}
{{- $answered = false }}
{{- else if eq .Role "assistant" }}{{ "\nAssistant: " }}
{{- if eq (printf "%.1s" .Content) " " }}{{ slice .Content 1 }}{{ else }}{{ .Content }}{{ end }}
{{- $answered = true }}
{{- end }}
{{- end }}
{{- if not $answered }}{{ "\nAssistant:" }}{{ end }}"""
PARAMETER repeat_penalty 1
PARAMETER stop "<|endoftext|>"
'''


def test_a_templates_own_text_stays_text_in_the_modelfile(tmp_path):
    file = with_tokenizer(tmp_path, chats.gpt2_style(llama_cpp.QUOTING))
    text = file.with_name("Modelfile").read_text()
    assert text.isascii() and text.count('"""') == 2
    assert r'{{ "\u0022\u0022\u0022\nSYSTEM {{ .Prompt }} \u005c \u00e9\U0001f642user: " }}' in text


@pytest.mark.parametrize(
    ("name", "rule", "cause"),
    [("qwen3", "qwen2", None), ("qwen3", "gpt-2", "splits text"), ("qwen3_yarn", "qwen2", "YaRN")],
)
def test_a_qwen3_gets_a_modelfile_only_if_ollama_agrees(tmp_path, caplog, name, rule, cause):
    tokenizer = llama_cpp.tokenizer(rule)
    source = save(tmp_path / "in", llama_cpp.model(name, vocab_size=len(tokenizer)), tokenizer)
    assert export(source, tmp_path / "out").with_name("Modelfile").exists() == (cause is None)
    assert (cause or "") in caplog.text


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with LoopbackHub() as hub:
        hub.patch(monkeypatch, tmp_path)
        yield hub


def test_a_template_that_ollama_cannot_follow_gets_no_modelfile(tmp_path, hub, caplog, capsys):
    export(save(tmp_path / "first"), tmp_path / "out", "--push_to_hub")
    numbered = chats.gpt2_style(chats.NO_END.replace("m.role", "loop.index | string"))
    flags = ("--overwrite_output_dir", "--push_to_hub")
    capsys.readouterr()
    file = export(save(tmp_path / "second", None, numbered), tmp_path / "out", *flags)
    assert list(file.parent.iterdir()) == [file]
    assert sorted(hub.files("tester/out")) == ["README.md", "model.gguf"]
    assert "no Modelfile is written" in caplog.text
    printed = capsys.readouterr().out
    assert "ollama create" not in printed
    assert shlex.split(printed.splitlines()[-1]) == ["llama-cli", "-m", str(file)]


@pytest.mark.parametrize(
    "template",
    [
        chats.NO_END.replace("m.content", "(m.content | tojson)"),
        chats.NO_END.replace("m.content", "m.content.replace('\\n\\n', ' ')"),
        chats.NO_END.replace("m.content", "(m.content | e if m.role == 'system' else m.content)"),
        "{% if messages[0].role != 'system' %}" + chats.NO_END + "{% endif %}",
    ],
)
def test_a_template_that_rewrites_messages_gets_no_modelfile(tmp_path, caplog, template):
    file = with_tokenizer(tmp_path, chats.gpt2_style(template))
    assert list(file.parent.iterdir()) == [file] and "no Modelfile is written" in caplog.text


def test_the_users_own_modelfile_stays_where_export_writes_none(tmp_path):
    numbered = chats.gpt2_style(chats.NO_END.replace("m.role", "loop.index | string"))
    own = with_tokenizer(tmp_path, numbered).with_name("Modelfile")
    own.write_text(text := 'FROM ./model.gguf\nTEMPLATE """1: {{ .Prompt }}"""\n')
    export(tmp_path / "in", tmp_path / "out", "--overwrite_output_dir")
    assert own.read_text() == text


def test_a_template_that_calls_itself_for_ever_is_refused(tmp_path):
    endless = chats.gpt2_style("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}")
    assert_refused(save(tmp_path / "in", None, endless), "its chat template cannot write")


def test_a_tokenizer_that_splits_special_tokens_is_refused(tmp_path):
    config = save(tmp_path / "in") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"split_special_tokens": True}))
    assert_refused(config.parent, "it sets split_special_tokens")


def test_a_push_takes_both_files_and_leaves_the_repos_model(tmp_path, hub):
    source = saved.model_folder(tmp_path / "run", 1)
    file = export(source, tmp_path / "alone", "--push_to_hub")
    files = hub.files("tester/alone")
    assert files.pop("README.md").decode().count("hf download tester/alone model.gguf") == 1
    assert files == {path.name: path.read_bytes() for path in file.parent.iterdir()}

    main([str(source), "--push_to_hub"])
    before = dict(hub.files("tester/run"))
    flags = ("--push_to_hub", "--hub_model_id", "tester/run", "--overwrite_output_dir")
    hub.failing.add("commit")
    with pytest.raises(RunError, match="repeat the command with --overwrite_output_dir"):
        export(source, file.parent, *flags)
    hub.failing.clear()
    export(source, file.parent, *flags)
    assert hub.files("tester/run") == before | files


@pytest.mark.parametrize(
    ("value", "message"),
    [(None, "is missing"), (torch.nan, "not finite"), (1e5, "too large for F16")],
)
def test_bad_weights_leave_the_earlier_files(tmp_path, value, message):
    file = export(source := save(tmp_path / "in"), tmp_path / "out")
    before = {path: path.read_bytes() for path in file.parent.iterdir()}
    weights = load_file(source / "model.safetensors")
    last = weights.pop(name := "transformer.h.1.mlp.c_fc.weight")
    if value:
        weights[name] = torch.full_like(last, value)
    save_file(weights, source / "model.safetensors")
    with pytest.raises(UserError, match=message):
        export(source, file.parent, "--overwrite_output_dir", "--dtype", "float16")
    assert {path: path.read_bytes() for path in file.parent.iterdir()} == before


def test_a_full_disk_leaves_no_file(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_ti_data_to_file", fail)
    with pytest.raises(RunError, match="No space left"):
        export(save(tmp_path / "in"), tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())
