"""Masked models and classifiers learn what the stock models learn in a plain loop."""

import itertools
import json

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from hfgpt2.data.order.steps import BatchPlan
from hfgpt2.kernels.loss import IGNORED
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.tasks.masked import MaskedLM, Masker
from hfgpt2.training.inputs import load_inputs
from tests.support import launch, runs, tasks, tiny

MASKED = ["BertForMaskedLM", "MegatronBertForMaskedLM"]
CLASSIFIERS = [f"{kind}ForSequenceClassification" for kind in ("GPT2", "Bert", "MegatronBert")]
ROWS = 13  # an epoch's last step leaves one rank, and one of the other's micro-batches, empty


def layouts(names, quick):
    every = itertools.product(names, ["zero2", "zero3", None])
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.slow) for case in every]


def on_two_ranks(words, engine):
    split = ("--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 2)
    zero = ("--deepspeed", engine) if engine else ()
    return launch.run(*words, *split, *zero, "--save_strategy", "no", "--json", ranks=2).ok()


def assert_follows(out, expected, start):
    actual = runs.trajectory(out)
    # Softmax ignores the keys' bias, so its gradient is rounding noise.
    for side in (actual, expected):
        side.weights = {n: value for n, value in side.weights.items() if "key.bias" not in n}
    runs.assert_follows(actual, expected, runs.weights(start))


@pytest.mark.parametrize("name", MASKED)
def test_the_head_runs_at_masked_positions_only_and_nothing_else_changes(name):
    tokenizer, ours, stock = tasks.word_pieces(), tasks.model(name), tasks.model(name)
    blocks = [torch.tensor(tokenizer(tiny.prose(size)).input_ids).numpy() for size in (70, 30)]
    batch = Masker(tokenizer, 0.15).batch(blocks, [[0], [1]])
    targets, seen = int((batch["labels"] != IGNORED).sum()), []
    ours.cls.register_forward_hook(lambda *call: seen.append(call[-1].shape[:-1].numel()))

    loss, expected = MaskedLM().loss(ours, batch, targets), stock(**batch).loss
    (loss + expected).backward()
    assert seen == [targets + 1]
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (ours, stock)))
    assert ours(**batch).logits.shape[:2] == batch["labels"].shape, "the hook must be gone"


@pytest.mark.parametrize(
    ("name", "engine"), layouts(MASKED, [(MASKED[0], "zero3"), (MASKED[1], "zero2")])
)
def test_mlm_follows_a_plain_loop(text_file, tmp_path, name, engine):
    start, out = tasks.saved(tmp_path / "model", name), tmp_path / "out"
    words = runs.flags(start, text_file, out, "--task", "mlm", "--max_train_samples", ROWS)
    words += ["--do_eval", "--max_eval_samples", 5]
    results = json.loads(on_two_ranks(words, engine).stdout)

    corpus = load_inputs(resolve_settings([*map(str, words[1:])])).corpus
    steps = corpus.train.steps(BatchPlan(42, runs.GLOBAL_BATCH, 1, 0, 1), 0)
    stock = AutoModelForMaskedLM.from_pretrained(start, attn_implementation="eager")
    assert_follows(out, tasks.plain_loop(stock, (step.batches[0] for step in steps)), start)
    trained, report = AutoModelForMaskedLM.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    loss = trained(**corpus.validation.batch(range(5))).loss
    assert results["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "engine"), layouts(CLASSIFIERS, [(CLASSIFIERS[0], "zero3"), (CLASSIFIERS[1], "zero2")])
)
def test_classification_follows_a_plain_loop(tmp_path, name, engine):
    start, out = tasks.saved(tmp_path / "model", name), tmp_path / "out"
    rows, header = tasks.rows(ROWS), ("label", "text_a", "text_b")
    data = tasks.write_tsv(tmp_path / "train.tsv", rows, header)
    words = runs.flags(start, data, out, "--task", "classification", "--test_file", data)
    done = on_two_ranks([*words, "--train_sampling_strategy", "sequential"], engine)
    assert "Transformers' own code" not in done.stderr

    # The saved tokenizer and config must give stock Transformers the same inputs.
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer("a", "b").input_ids[-2 if "GPT2" in name else 2] in tokenizer.all_special_ids
    trained = AutoModelForSequenceClassification.from_pretrained(out)

    def batch(some):
        labels, *texts = map(list, zip(*some, strict=True))
        inputs = tokenizer(*texts, padding=True, truncation=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor([trained.config.label2id[x] for x in labels])}

    epoch = [batch(rows[at : at + runs.GLOBAL_BATCH]) for at in range(0, ROWS, runs.GLOBAL_BATCH)]
    stock = AutoModelForSequenceClassification.from_pretrained(
        start, attn_implementation="eager", pad_token_id=tokenizer.pad_token_id
    )
    assert_follows(out, tasks.plain_loop(stock, itertools.cycle(epoch)), start)

    results, output = json.loads(done.stdout), trained(**batch(rows))
    assert results["test_loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    confusion = {label: {} for label in tasks.WORDS}
    for (truth, *_), best in zip(rows, output.logits.argmax(-1).tolist(), strict=True):
        guess = trained.config.id2label[best]
        confusion[truth][guess] = confusion[truth].get(guess, 0) + 1
    assert results["test_confusion_matrix"] == confusion


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MASKED, *CLASSIFIERS])
def test_bf16_with_checkpointing_stays_near_fp32(text_file, tmp_path, name):
    task = "mlm" if name in MASKED else "classification"
    data = text_file if task == "mlm" else tasks.write_tsv(tmp_path / "a.tsv", tasks.rows(40))
    start, losses = tasks.saved(tmp_path / "model", name), []
    for precision, saving in ("fp32", "off"), ("bf16", "full"):
        words = runs.flags(start, data, tmp_path / precision, "--task", task, "--do_eval")
        words += ["--precision", precision, "--checkpointing", saving, "--deepspeed", "zero3"]
        launch.run(*words, "--save_strategy", "no").ok()
        losses.append(runs.history(tmp_path / precision, "loss"))
    assert losses[1] == pytest.approx(losses[0], abs=0.02) and losses[1] != losses[0]


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["mlm", "classification"])
def test_a_card_learns_what_the_cpu_learns(text_file, tmp_path, task):
    name = MASKED[1] if task == "mlm" else CLASSIFIERS[1]
    data = text_file if task == "mlm" else tasks.write_tsv(tmp_path / "a.tsv", tasks.rows(ROWS))
    start = tasks.saved(tmp_path / "model", name)
    for device in ("cpu", "gpu"):
        words = runs.flags(start, data, tmp_path / device, "--task", task, "--deepspeed", "zero3")
        launch.run_command("hfgpt2", *words, gpu=device == "gpu").ok()
    on_cpu, on_card = (runs.history(tmp_path / device, "loss") for device in ("cpu", "gpu"))
    assert on_card == pytest.approx(on_cpu, abs=1e-3)
