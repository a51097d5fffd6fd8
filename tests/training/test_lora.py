"""LoRA runs of the real command, against a plain loop on the stock model with stock peft."""

import shutil
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    set_seed,
)

from hfgpt2.commands import export
from tests.support import families, launch, runs, tasks, tiny
from tests.support.adapters import peft
from tests.support.adapters import weights as adapter
from tests.support.hub import LoopbackHub

LORA = ("--lora_rank", 3, "--train_sampling_strategy", "sequential")
SELECTIVE = ("--checkpointing", "selective")
RATE, CLIP = 1e-2, 0.1


def words(model, text, out, engine="none", ranks=1, *more):
    return [
        *runs.flags(model, text, out, *LORA, "--learning_rate", RATE, "--max_grad_norm", CLIP),
        *(() if engine == "none" else ("--deepspeed", engine)),
        *("--per_device_train_batch_size", runs.GLOBAL_BATCH // ranks, *more),
    ]


def train(model, text, out, engine="none", ranks=1, *more):
    return launch.run(*words(model, text, out, engine, ranks, *more), ranks=ranks).ok()


def same_adapter(one, other):
    torch.testing.assert_close(adapter(one), adapter(other), rtol=0, atol=0)


@cache
def plain_loop(model_dir, text_file):
    base = AutoModelForCausalLM.from_pretrained(model_dir, attn_implementation="eager")
    set_seed(42)
    is_gpt2 = base.config.model_type == "gpt2"
    options = peft.LoraConfig(
        r=3, lora_alpha=6, target_modules="all-linear", fan_in_fan_out=is_gpt2
    )
    model = peft.get_peft_model(base, options).train()
    initial = {name: p.clone() for name, p in peft.get_peft_model_state_dict(model).items()}
    ids = AutoTokenizer.from_pretrained(model_dir)(text_file.read_text(), verbose=False).input_ids
    rows = torch.tensor(ids[: runs.STEPS * runs.GLOBAL_BATCH * runs.BLOCK]).view(-1, runs.BLOCK)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, eps=runs.EPSILON, weight_decay=runs.DECAY)
    losses, norms = [], []
    for step, batch in enumerate(rows.split(runs.GLOBAL_BATCH)):
        loss = F.cross_entropy(model(batch).logits[:, :-1].flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, CLIP).item())
        losses.append(loss.item())
        optimizer.param_groups[0]["lr"] = RATE * (1 - step / runs.STEPS)
        optimizer.step()
        optimizer.zero_grad()
    assert max(norms) > CLIP, "clipping must take part"
    return runs.Trajectory(losses, norms, peft.get_peft_model_state_dict(model)), initial


def assert_follows_plain_loop(out, model_dir, text_file):
    actual = runs.Trajectory(
        runs.history(out, "loss"), runs.history(out, "grad_norm"), adapter(out)
    )
    runs.assert_follows(actual, *plain_loop(model_dir, text_file))


@pytest.fixture(scope="module")
def finished(model_dir, text_file, tmp_path_factory):
    out = tmp_path_factory.mktemp("lora") / "out"
    more = ("--save_steps", 5, "--save_total_limit", 0, "--sample_tokens", 4)
    train(model_dir, text_file, out, "none", 1, *more, "--checkpointing", "selective")
    return out


def test_follows_a_plain_loop_without_deepspeed(finished, model_dir, text_file):
    assert_follows_plain_loop(finished, model_dir, text_file)
    assert not launch.read_json(finished / "run.json")["kernels"]["stock"]
    assert not [*finished.rglob("model*.safetensors"), *finished.rglob("config.json")]


@pytest.mark.parametrize(
    ("engine", "ranks", "checkpointing"),
    [
        ("zero2", 2, "full"),
        ("zero3", 2, "selective"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("none", 2, "full"),
                ("baseline", 2, "off"),
                ("zero1", 2, "selective"),
                ("zero2_offload", 1, "off"),
                ("zero3", 2, "full"),
                ("zero3_offload", 2, "off"),
            ]
        ),
    ],
)
def test_follows_a_plain_loop(model_dir, text_file, tmp_path, engine, ranks, checkpointing):
    train(model_dir, text_file, tmp_path, engine, ranks, "--checkpointing", checkpointing)
    assert_follows_plain_loop(tmp_path, model_dir, text_file)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(tiny.gpt_neo, id="gpt_neo", marks=pytest.mark.slow),
        pytest.param(partial(tiny.gpt2, n_embd=256), id="own_matmul", marks=pytest.mark.slow),
        *(
            pytest.param(
                partial(families.build, name), id=name, marks=[pytest.mark.slow] * (name != "qwen3")
            )
            for name in families.LISTED
        ),
    ],
)
def test_other_models_follow_a_plain_loop(make, tokenizer, text_file, tmp_path):
    make().save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    train(tmp_path / "model", text_file, tmp_path / "out", "zero2", 1, *SELECTIVE)
    assert_follows_plain_loop(tmp_path / "out", tmp_path / "model", text_file)


@pytest.mark.parametrize(
    ("engine", "ranks"),
    [
        ("none", 1),
        pytest.param("zero3", 2, marks=pytest.mark.slow),
        pytest.param("zero2", 2, marks=pytest.mark.slow),
    ],
)
def test_resumes_exactly_in_bf16_with_dropout_and_new_tokens(
    model_dir, text_file, tmp_path, engine, ranks
):
    more = (
        *("--precision", "bf16", "--lora_dropout", 0.1, "--add_tokens", "the", "<|a|>"),
        *("--max_steps", 4, "--save_steps", 2, "--save_total_limit", 0, "--sample_tokens", 2),
    )
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    outcome = train(model_dir, text_file, whole, engine, ranks, *more)
    assert "no sample" not in outcome.stderr
    shutil.copytree(whole / "checkpoint-2", resumed / "checkpoint-2")
    assert "Resuming" in train(model_dir, text_file, resumed, engine, ranks, *more).stderr
    same_adapter(whole, resumed)
    before, after = adapter(whole / "checkpoint-2"), adapter(whole)
    assert "base_model.model.transformer.wte.weight" in after
    for name, weight in after.items():
        assert not torch.equal(weight, before[name]), name
        assert not torch.equal(weight, weight.bfloat16().float()), name


def test_the_same_command_finds_the_run_finished_and_another_rank_is_another_run(
    finished, model_dir, text_file
):
    again = words(model_dir, text_file, finished, "none", 1)
    assert "already finished" in launch.run(*again).ok().stderr
    launch.run(*again, "--lora_rank", 2).refused("--lora_rank was 3, now 2")


def test_the_best_adapter_is_kept(model_dir, text_file, tmp_path):
    # The loss falls, so calling the highest the best makes the first evaluation win.
    best = ("--load_best_model_at_end", "--greater_is_better", "true", "--metric_for_best_model")
    steps = ("--eval_steps", 3, "--save_steps", 3, "--save_total_limit", 0)
    train(model_dir, text_file, tmp_path, "zero2", 1, *best, "loss", *steps)
    same_adapter(tmp_path, tmp_path / "checkpoint-3")
    same_adapter(tmp_path, tmp_path / "checkpoint-10" / "best")


def test_export_merges_what_stock_peft_loads(finished, model_dir, tmp_path):
    launch.run("export", finished, "--output_dir", tmp_path / "merged").ok()
    tokens = torch.randint(tiny.VOCAB, (2, 16))
    base = AutoModelForCausalLM.from_pretrained(model_dir)
    untrained = base(tokens).logits
    expected = peft.PeftModel.from_pretrained(base, finished)(tokens).logits
    assert (expected - untrained).abs().max() > 0.01
    for folder in (tmp_path / "merged", finished, finished / "checkpoint-10"):
        logits = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits
        torch.testing.assert_close(logits, expected)
    assert not list((tmp_path / "merged").glob("adapter*"))
    onto_base = ("export", finished, "--output_dir", model_dir, "--overwrite_output_dir")
    launch.run(*onto_base).refused("it holds the base model")


def test_export_pushes_the_adapter_and_then_the_merged_model(finished, tmp_path, monkeypatch):
    push = [str(finished), "--push_to_hub", "--hub_model_id", "tester/m"]
    with LoopbackHub() as hub:
        hub.patch(monkeypatch, tmp_path)
        export.main(push)
        assert {"adapter_config.json", "adapter_model.safetensors"} <= hub.files("tester/m").keys()
        assert b"library_name: peft" in hub.files("tester/m")["README.md"]
        export.main([*push, "--output_dir", str(tmp_path / "merged")])
        files = hub.files("tester/m")
    assert "model.safetensors" in files
    assert not [name for name in files if name.startswith("adapter")]
    assert b"library_name: transformers" in files["README.md"]


def test_a_classifier_on_a_masked_model_keeps_its_head_and_pooler(tmp_path):
    base, out = tasks.saved(tmp_path / "base", "BertForMaskedLM"), tmp_path / "out"
    table = tasks.write_tsv(tmp_path / "rows.tsv", tasks.rows(24))
    more = ("--task", "classification", "--validation_file", table, "--do_eval", "--max_steps", 3)
    train(base, table, out, "zero3", 1, *more)
    export.main([str(out), "--output_dir", str(tmp_path / "merged")])
    config = AutoConfig.from_pretrained(out / "model_config.json")
    stock = AutoModelForSequenceClassification.from_pretrained(base, config=config)
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    labels, texts, _ = zip(*tasks.rows(24), strict=True)
    batch = tasks.word_pieces()(list(texts), padding=True, return_tensors="pt")
    batch["labels"] = torch.tensor([config.label2id[label] for label in labels])
    reported = launch.read_json(out / "all_results.json")["eval_loss"]
    for model in (peft.PeftModel.from_pretrained(stock, out), merged):
        assert model(**batch).loss.item() == pytest.approx(reported, abs=1e-6)
    assert merged.classifier.bias.abs().min() > 0, "it starts at zero"


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["none", "zero3"])
def test_follows_a_plain_loop_on_a_gpu(model_dir, text_file, tmp_path, engine):
    launch.run_command("hfgpt2", *words(model_dir, text_file, tmp_path, engine), gpu=True).ok()
    assert_follows_plain_loop(tmp_path, model_dir, text_file)
