"""DPO with cached scores teaches what a plain loop with two stock models teaches."""

import copy
import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hfgpt2
from hfgpt2.data.order.steps import BatchPlan
from hfgpt2.errors import UserError
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.resolve import resolve
from hfgpt2.tasks.base import Preliminaries, make_task
from hfgpt2.tasks.sft.batches import Layout
from hfgpt2.training.evaluation import starting_model
from hfgpt2.training.inputs import load_inputs
from hfgpt2.training.preparation import checked_kernels, fast_model
from hfgpt2.training.resume.identity import starting_digest
from tests.support import answers, families, launch, pairs, plans, runs, tasks, tiny

# The last batch of an epoch has one pair, which leaves a second rank with a filler.
ROWS, BETA = pairs.rows(13), 0.3
ALONE, PLAN = Ranks(0, 1, torch.device("cpu")), BatchPlan(0, 4, 1, 0, 1, shuffle=False)
HALVES = "--per_device_train_batch_size 2"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def prepared(model_dir, folder, *, layout=None, steps=None, may_load=True, **given):
    file = answers.write(folder / "pairs.jsonl", ROWS)
    given = {"model_name_or_path": model_dir, "train_file": file, "precision": "fp32"} | given
    given |= {"cache_dir": folder / "cache", "beta": BETA, "do_train": True, "use_cpu": True}
    settings = resolve(given)
    inputs = load_inputs(settings)
    inputs.corpus.train.blocks.layout = layout or inputs.corpus.train.blocks.layout
    kernels = checked_kernels(settings, inputs, ALONE, None)
    start = partial(starting_model, settings, inputs, kernels, ALONE) if may_load else nullcontext
    before = Preliminaries(ALONE, PLAN, steps, start, partial(starting_digest, settings, kernels))
    task = make_task(settings, inputs, kernels).made_ready(settings, inputs, before)
    return task, inputs, partial(fast_model, settings, inputs, kernels)


def moved(*models):
    """Each by the same change, as if it had been trained."""
    with torch.no_grad():
        for model in models:
            torch.manual_seed(1)
            for weight in model.parameters():
                weight.add_(torch.randn_like(weight), alpha=0.02)


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("gpt2", {}),
        ("gpt2", {"layout": Layout(line_tokens=40)}),  # as on a GPU
        ("gpt2", {"attention": "sdpa", "fused_kernels": False}),
        ("llama", {"checkpointing": "full"}),
        ("capped", {}),
        *(slow(kind, {}) for kind in (*families.LISTED, "alibi", "positions_from_mask")),
    ],
)
def test_loss_gradients_and_scores_are_those_of_two_stock_models(kind, given, tokenizer, tmp_path):
    stock = tiny.gpt2(0.3) if kind == "gpt2" else families.build(kind, attention_dropout=0.3)
    stock.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    task, inputs, load = prepared(tmp_path / "model", tmp_path, steps=1, **given)
    model, plain = load().train(), pairs.PlainDpo(stock, inputs.tokenizer, BETA)
    moved(model, stock)
    step = next(inputs.corpus.train.steps(PLAN, 0))
    loss, wanted = task.loss(model, step.batches[0], step.targets), plain(ROWS[:4])
    loss.backward()
    wanted.loss.backward()
    assert abs(wanted.loss - math.log(2)) > 1e-3
    torch.testing.assert_close(loss, wanted.loss, atol=2e-5, rtol=0)
    ours, theirs = ({n: p.grad for n, p in each.named_parameters()} for each in (model, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)

    with torch.no_grad():
        metrics = task.metrics(task.score(model.eval(), step.batches[0]).tolist())
    figures = {
        "loss": wanted.loss,
        "accuracy": (wanted.chosen > wanted.rejected).float().mean(),
        "chosen_reward": wanted.chosen.mean(),
        "rejected_reward": wanted.rejected.mean(),
    }
    assert metrics == pytest.approx({f"eval_{k}": x.item() for k, x in figures.items()}, abs=2e-5)


@pytest.mark.slow
def test_loss_and_gradients_are_trls(model_dir, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    task, inputs, load = prepared(model_dir, tmp_path)
    model, stock = load().train(), AutoModelForCausalLM.from_pretrained(model_dir)
    peer = trl.DPOTrainer(
        stock,
        copy.deepcopy(stock),
        trl.DPOConfig(tmp_path, beta=BETA, use_cpu=True, bf16=False, report_to="none"),
        train_dataset=datasets.Dataset.from_list(ROWS[:4]),
        processing_class=AutoTokenizer.from_pretrained(model_dir),
    )
    moved(model, stock)
    step = next(inputs.corpus.train.steps(PLAN, 0))
    loss = task.loss(model, step.batches[0], step.targets)
    wanted = peer.compute_loss(stock.train(), peer.data_collator(list(peer.train_dataset)))
    loss.backward()
    wanted.backward()
    torch.testing.assert_close(loss, wanted, atol=2e-5, rtol=0)
    ours, theirs = ({n: p.grad for n, p in each.named_parameters()} for each in (model, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-3)


def test_the_starting_model_scores_each_pair_once(tokenizer, tmp_path):
    tiny.gpt2().save_pretrained(folder := tmp_path / "model")
    tokenizer.save_pretrained(folder)

    def table(**options):
        return torch.tensor(prepared(folder, tmp_path, **options)[1].corpus.train.blocks.reference)

    short = table(steps=2)
    assert short.isfinite().all(1).tolist() == [True] * 8 + [False] * 5
    assert torch.equal(table(steps=2, may_load=False)[:8], short[:8])
    whole = table()
    assert torch.equal(whole[:8], short[:8]) and whole.isfinite().all()
    assert torch.equal(table(may_load=False, learning_rate=1), whole)

    (file,) = (tmp_path / "cache").rglob("reference-*.npy")
    file.write_bytes(file.read_bytes()[:-9])
    assert torch.equal(table(), whole)
    moved(other := tiny.gpt2().eval())
    other.save_pretrained(folder)
    torch.testing.assert_close(table(), pairs.log_probs(other, tokenizer, ROWS))


def flags(model, folder, *more):
    file = answers.write(folder / "pairs.jsonl", ROWS)
    own = ["--block_size", 64, "--cache_dir", folder / "cache"]
    return runs.flags(model, file, folder / "out", *own, *more)


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        (None, f"{HALVES} --gradient_accumulation_steps 2"),
        (2, f"{HALVES} --deepspeed zero3"),
        slow(2, HALVES),
        slow(2, f"{HALVES} --deepspeed zero1"),
        slow(2, f"{HALVES} --deepspeed zero2"),
        slow(2, f"{HALVES} --deepspeed zero3_offload"),
        slow(2, f"{HALVES} --deepspeed zero3 --fused_kernels false --attention sdpa"),
    ],
)
def test_a_run_follows_the_plain_loop(ranks, more, dropout_model, tmp_path):
    words = flags(dropout_model, tmp_path, "--train_sampling_strategy", "sequential")
    scoring = ["--do_eval", "--validation_file", tmp_path / "pairs.jsonl"]
    outcome = launch.run(*words, *scoring, *more.split(), ranks=ranks).ok()
    assert "so this run uses --task dpo" in outcome.stderr and "chosen reward" in outcome.stdout
    stock, out = AutoModelForCausalLM.from_pretrained(dropout_model), tmp_path / "out"
    plain = pairs.PlainDpo(stock, AutoTokenizer.from_pretrained(dropout_model), 0.1)
    epoch = [{"pairs": ROWS[at : at + runs.GLOBAL_BATCH]} for at in range(0, 13, runs.GLOBAL_BATCH)]
    expected = tasks.plain_loop(plain, epoch * runs.STEPS)
    runs.assert_follows(runs.trajectory(out), expected, runs.weights(dropout_model))

    results = launch.read_json(out / "all_results.json")
    assert results["initial_eval_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert results["eval_loss"] == pytest.approx(plain(ROWS).loss.item(), abs=1e-4)
    assert launch.read_json(out / "config.json")["attn_pdrop"] == stock.config.attn_pdrop > 0
    card = (out / "README.md").read_text()
    assert "# Preference-tuned" in card and "Reward of the rejected" in card and "--beta" in card


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        (None, "--lora_rank 4 --deepspeed zero2 --precision bf16"),
        slow(None, "--lora_rank 4"),
        slow(None, "--precision bf16"),
        slow(2, "--lora_rank 4 --deepspeed zero3 --precision bf16"),
        slow(2, "--deepspeed zero2 --precision bf16"),
    ],
)
def test_a_run_resumes_exactly_even_without_its_cache(ranks, more, model_dir, tmp_path):
    words = flags(model_dir, tmp_path, "--save_steps", 5, "--do_eval", *more.split())
    launch.run(*words, ranks=ranks).ok()
    losses = runs.history(tmp_path / "out", "loss")
    assert losses[0] == pytest.approx(math.log(2), abs=1e-4) and losses[-1] < losses[0]
    again = ["--resume_from_checkpoint", tmp_path / "out/checkpoint-5", "--overwrite_cache"]
    launch.run(*words, *again, "--output_dir", tmp_path / "again", ranks=ranks).ok()
    assert runs.history(tmp_path / "again", "loss") == losses
    launch.run(*words, "--beta", 0.5, ranks=ranks).refused("--beta was 0.1")


def test_from_python_with_rows_in_memory(model_dir, tmp_path):
    given = {"model_name_or_path": model_dir, "output_dir": tmp_path, "use_cpu": True}
    run = hfgpt2.train(train_data=ROWS, max_steps=8, learning_rate=3e-3, **given)
    assert run.metrics["eval_chosen_reward"] > run.metrics["eval_rejected_reward"]
    assert run.metrics["eval_accuracy"] == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"beta": 0}, "--beta: 0 is out of range"),
        ({"streaming": True, "max_steps": 1}, "--streaming"),
        ({"do_train": False, "do_eval": True}, "Add --do_train"),
        ({"train_on_prompt": True}, "belongs to --task sft"),
        ({"label_smoothing_factor": 0.1}, "--label_smoothing_factor"),
        ({"lora_rank": 2, "lora_dropout": 0.1}, "--lora_dropout"),
        ({"cuda_graphs": True}, "--cuda_graphs"),
        ({"output_dir": "MODEL"}, "would replace its starting model"),
    ],
)
def test_what_it_cannot_do_is_refused(given, message, model_dir, tmp_path):
    given = {name: model_dir if value == "MODEL" else value for name, value in given.items()}
    file = answers.write(tmp_path / "pairs.jsonl", ROWS)
    with pytest.raises(UserError, match=message):
        load_inputs(
            resolve({"model_name_or_path": model_dir, "train_file": file, "task": "dpo"} | given)
        )


def test_a_plan_counts_two_sequences_a_pair_and_one_model():
    flags = "--hardware 4xA100 --bf16 --block_size 256 --config_overrides resid_pdrop=0"
    dpo = plans.report(flags, "--task dpo --per_device_train_batch_size 16")
    sft = plans.report(flags, "--task sft --per_device_train_batch_size 32")
    assert dpo.given.memory == sft.given.memory
    assert not dpo.given.setup.fits_pipeline
