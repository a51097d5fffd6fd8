"""Packed rows teach what a plain loop over unpacked rows teaches the stock model."""

import json

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    pipeline,
)

from hfgpt2.commands import eval as eval_command
from hfgpt2.commands import generate
from hfgpt2.data.order.steps import BatchPlan
from hfgpt2.inference.continuation import Continuation
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.resolve import resolve
from hfgpt2.settings.shipped import shipped
from hfgpt2.tasks.base import make_task
from hfgpt2.tasks.sft.batches import Layout
from hfgpt2.training.inputs import load_inputs
from hfgpt2.training.preparation import checked_kernels, fast_model
from tests.support import answers, chats, families, launch, runs, tasks, tiny

# The last batch of an epoch has one row, which leaves a second rank with a filler.
ROWS = {"plain": answers.completions(13), "chat": answers.conversations(13)}


def stock_batches(model_dir, rows):
    tokenizer = AutoTokenizer.from_pretrained(model_dir)
    tokenizer.chat_template = shipped("chat_template")["plain"].read_text()
    size = runs.GLOBAL_BATCH
    epoch = [answers.padded_batch(tokenizer, rows[at:][:size]) for at in range(0, len(rows), size)]
    return epoch * runs.STEPS


def flags(model, rows, folder, *more):
    file = answers.write(folder / "rows.jsonl", rows)
    return runs.flags(model, file, folder / "out", "--block_size", 64, *more)


def small_model(kind):
    return getattr(tiny, kind)() if kind in ("gpt2", "gpt_neo") else families.build(kind)


@pytest.mark.parametrize(
    ("kind", "given", "layout"),
    [
        ("gpt2", {}, None),
        ("gpt2", {}, Layout(line_tokens=60)),  # as on a GPU
        ("gpt2", {"label_smoothing_factor": 0.1}, None),
        ("gpt2", {"attention": "sdpa", "fused_kernels": False}, None),
        ("gpt_neo", {}, None),
        *((kind, {}, None) for kind in families.LISTED),
        ("llama", {"attention": "eager"}, None),
        ("gemma3", {"label_smoothing_factor": 0.1}, Layout(line_tokens=60)),
        ("capped", {}, None),
        ("alibi", {}, None),
    ],
)
def test_loss_and_gradients_are_those_of_each_row_alone(kind, given, layout, tokenizer, tmp_path):
    stock, rows = small_model(kind), ROWS["chat"][:4]
    stock.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    file = answers.write(tmp_path / "rows.jsonl", rows)
    given = given | {"model_name_or_path": tmp_path, "train_file": file, "precision": "fp32"}
    settings = resolve(given | {"task": "sft", "do_train": True, "use_cpu": True})
    inputs = load_inputs(settings)
    inputs.corpus.train.blocks.layout = layout or inputs.corpus.train.blocks.layout
    kernels = checked_kernels(settings, inputs, Ranks(0, 1, torch.device("cpu")), None)
    model, task = (
        fast_model(settings, inputs, kernels).train(),
        make_task(settings, inputs, kernels),
    )
    step = next(inputs.corpus.train.steps(BatchPlan(0, 4, 1, 0, 1), 0))
    loss = task.loss(model, step.batches[0], step.targets)
    loss.backward()

    alone = [answers.padded_batch(inputs.tokenizer, [row]) for row in rows]
    logits = torch.cat([stock.train()(row["input_ids"]).logits[0, :-1] for row in alone])
    targets = torch.cat([row["labels"][0, 1:] for row in alone])
    smoothing = settings.trainer.label_smoothing_factor
    wanted = torch.nn.functional.cross_entropy(logits, targets, label_smoothing=smoothing)
    wanted.backward()
    torch.testing.assert_close(loss, wanted)
    ours, theirs = ({n: p.grad for n, p in each.named_parameters()} for each in (model, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-4)

    with torch.no_grad():
        total, right, count = task.score(model.eval(), step.batches[0]).tolist()
    assert (right, count) == ((logits.argmax(-1) == targets).sum(), (targets != -100).sum())
    assert total / count == pytest.approx(torch.nn.functional.cross_entropy(logits, targets).item())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


HALVES = "--per_device_train_batch_size 2"


@pytest.mark.parametrize(
    ("form", "ranks", "more"),
    [
        ("plain", None, f"{HALVES} --gradient_accumulation_steps 2"),
        ("chat", 2, f"{HALVES} --deepspeed zero3"),
        ("chat", 2, f"{HALVES} --gradient_accumulation_steps 2 --pipeline_stages 2"),
        slow("chat", 2, HALVES),
        slow("chat", 2, f"{HALVES} --deepspeed zero1"),
        slow("plain", 2, f"{HALVES} --deepspeed zero2"),
        slow("chat", 2, f"{HALVES} --deepspeed zero3 --fused_kernels false --attention sdpa"),
        slow(
            "plain",
            2,
            f"{HALVES} --gradient_accumulation_steps 2 --pipeline_stages 2 --fused_kernels false",
        ),
        slow("chat", None, "--streaming --checkpointing full"),
    ],
)
def test_a_run_follows_the_plain_loop(form, ranks, more, model_dir, tmp_path):
    words = flags(model_dir, ROWS[form], tmp_path, "--train_sampling_strategy", "sequential")
    scoring = ["--do_eval", "--validation_file", tmp_path / "rows.jsonl"]
    outcome = launch.run(*words, *scoring, *more.split(), ranks=ranks).ok()
    assert "so this run uses --task sft" in outcome.stderr
    stock, out = AutoModelForCausalLM.from_pretrained(model_dir), tmp_path / "out"
    expected = tasks.plain_loop(stock, stock_batches(model_dir, ROWS[form]))
    runs.assert_follows(runs.trajectory(out), expected, runs.weights(model_dir))
    everything = answers.padded_batch(AutoTokenizer.from_pretrained(out), ROWS[form])
    loss = stock.eval()(**everything).loss.item()
    assert launch.read_json(out / "all_results.json")["eval_loss"] == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize("more", [(), slow(("--streaming",)), slow(("--lora_rank", 4))])
def test_a_resumed_run_is_the_same_run(more, dropout_model, tmp_path):
    words = flags(dropout_model, ROWS["chat"], tmp_path, "--save_steps", 5, "--do_eval", *more)
    launch.run(*words).ok()
    again = ["--resume_from_checkpoint", tmp_path / "out/checkpoint-5"]
    launch.run(*words, *again, "--output_dir", tmp_path / "again").ok()
    assert runs.same_weights(tmp_path / "out", tmp_path / "again")
    launch.run(*words, "--train_on_prompt").refused("--train_on_prompt was")


@pytest.mark.parametrize("more", [(), slow(("--lora_rank", 8))])
def test_plain_transformers_chats_with_the_result_and_stops(more, model_dir, tmp_path):
    replies = {"the": "in a", "or": "is the of"}
    rows = [{"messages": answers.messages([pair])} for pair in replies.items()]
    learning = ["--max_steps", 80, "--learning_rate", 0.01, "--logging_steps", 80]
    words = flags(model_dir, rows, tmp_path, "--chat_template", "chatml", *learning, *more)
    launch.run(*words).ok()
    out = tmp_path / "out"
    if more:
        launch.run("export", out, "--output_dir", out := tmp_path / "merged").ok()
    chat = pipeline("text-generation", model=str(out), device="cpu")
    end = chat.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert GenerationConfig.from_pretrained(out).eos_token_id == [end, 0]
    for question, reply in replies.items():
        (result,) = chat(
            [{"role": "user", "content": question}], max_new_tokens=20, do_sample=False
        )
        assert result["generated_text"][-1]["content"] == reply
    card = (out / "README.md").read_text()
    assert "# Chat model" in card
    assert '"role": "user"' in card


@pytest.mark.parametrize(
    ("tokenizer_of", "form", "template"),
    [
        (chats.gpt2_style, "plain", None),
        (chats.gpt2_style, "plain", "alpaca"),
        (chats.chatml, "chat", None),
        (chats.sentencepiece_style, "plain", None),
        (chats.sentencepiece_style, "chat", None),
    ],
)
def test_the_other_commands_feed_the_tokens_that_were_learned(
    tokenizer_of, form, template, tmp_path, monkeypatch, capsys, caplog
):
    tokenizer, rows = tokenizer_of(), ROWS[form][:4]
    ends = {"eos_token_id": tokenizer.eos_token_id, "vocab_size": len(tokenizer)}
    stock = tiny.gpt2(n_positions=256, **ends).eval()
    stock.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    file = answers.write(tmp_path / "rows.jsonl", rows)
    given = {"model_name_or_path": tmp_path, "train_file": file, "task": "sft", "do_train": True}
    inputs = load_inputs(resolve(given | ({"chat_template": template} if template else {})))
    inputs.tokenizer.save_pretrained(tmp_path)
    learned = list(inputs.corpus.train.blocks)
    if tokenizer_of is chats.sentencepiece_style:
        assert all(row.ids.tolist().count(1) == row.ids[0] == 1 for row in learned)  # one <s>

    fed, begin = [], Continuation.__init__

    def note(self, rules, prompt, *rest):
        fed.append(prompt)
        begin(self, rules, prompt, *rest)

    monkeypatch.setattr(Continuation, "__init__", note)
    words = [str(tmp_path), "--use_cpu", "--fused_kernels", "false", *["--chat"] * bool(template)]
    generate.main([*words, "--prompt_file", str(file), "--max_new_tokens", "1"])
    capsys.readouterr()
    scoring = ["--validation_file", str(file), "--json"]
    eval_command.main([*words, *scoring, "--metric", "exact_match", "--max_new_tokens", "1"])
    last_prompts = [row.ids[: (~row.is_target).nonzero()[0][-1] + 1].tolist() for row in learned]
    assert fed == last_prompts * 2

    batch = Layout(packs=False).collate(learned)
    loss = json.loads(capsys.readouterr().out)["loss"]
    assert loss == pytest.approx(stock(**batch).loss.item(), abs=1e-5)
    assert "add --chat" not in caplog.text
    if template:
        eval_command.main([*words[:-1], *scoring])
        assert "add --chat" in caplog.text


def test_the_head_is_given_the_targets_alone(model_dir, tmp_path):
    file = answers.write(tmp_path / "rows.jsonl", ROWS["chat"])
    given = {"model_name_or_path": model_dir, "train_file": file, "task": "sft", "use_cpu": True}
    settings = resolve(given | {"do_train": True})
    inputs = load_inputs(settings)
    kernels = checked_kernels(settings, inputs, Ranks(0, 1, torch.device("cpu")), None)
    model, seen = fast_model(settings, inputs, kernels).train(), []
    model.lm_head.register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[:-1]))
    step = next(inputs.corpus.train.steps(BatchPlan(0, 4, 1, 0, 1), 0))
    make_task(settings, inputs, kernels).loss(model, step.batches[0], step.targets)
    assert seen == [(step.targets,)]
