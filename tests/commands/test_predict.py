"""From a bare vocabulary to predictions: mlm, export, classification and predict, on two ranks."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from transformers import pipeline

from hfgpt2.commands import predict as command
from hfgpt2.errors import UserError
from tests.support import launch, runs, tasks

ODD = ["", '"fine', "the film is " * 40 + "poor", 'awful"', "   ", "[SEP] <|endoftext|>", "好"]
TEXTS = [text for _, text, _ in tasks.rows(12, seed=2)] + ODD


def on_two_ranks(*words):
    return launch.run(*words, ranks=2).ok()


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    vocabulary, corpus = folder / "vocab.txt", folder / "corpus.txt"
    vocabulary.write_text("\n".join(tasks.VOCABULARY) + "\n", encoding="utf-8")
    corpus.write_text("\n".join(text for _, text, _ in tasks.rows(120)), encoding="utf-8")
    shared = ("train", "--precision", "fp32", "--per_device_train_batch_size", 6)
    mlm = [
        *(*shared, "--task", "mlm", "--model_type", "bert", "--tokenizer_name", vocabulary),
        *("--config_overrides", ",".join(f"{key}={n}" for key, n in tasks.SHAPE.items())),
        *("--train_file", corpus, "--line_by_line", "--block_size", 16, "--deepspeed", "zero3"),
        *("--max_steps", 6, "--save_steps", 3, "--learning_rate", 0.003),
    ]
    on_two_ranks(*mlm, "--output_dir", folder / "mlm")
    launch.run("export", folder / "mlm" / "checkpoint-6", "--output_dir", folder / "bert").ok()
    classification = [
        *(*shared, "--task", "classification", "--model_name_or_path", folder / "bert"),
        *("--train_file", tasks.write_tsv(folder / "train.tsv", tasks.rows(240))),
        *("--validation_file", tasks.write_tsv(folder / "dev.tsv", tasks.rows(21, seed=1))),
        *("--block_size", 24, "--deepspeed", "zero2", "--learning_rate", 0.005),
        *("--num_train_epochs", 4, "--save_total_limit", 0),
    ]
    done = on_two_ranks(*classification, "--output_dir", folder / "classifier")
    test_file = tasks.write_tsv(folder / "test.tsv", [(text,) for text in TEXTS], ["text_a"])
    return SimpleNamespace(
        folder=folder, mlm=mlm, classifier=classification, done=done, test_file=test_file
    )


def flags(model, test_file, output, *more):
    words = ("--model_name_or_path", model, "--test_file", test_file, "--output_file", output)
    return [*map(str, (*words, *more))]


def read(output):
    header, *rows = (line.split("\t") for line in output.read_text().splitlines())
    assert header == ["label", "prob"]
    return [row[0] for row in rows], torch.tensor([[*map(float, row[1].split())] for row in rows])


def predicted(model, test_file, output, *more):
    command.main(flags(model, test_file, output, "--output_prob", "--use_cpu", *more))
    return read(output)


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], atol=5e-6, rtol=0)


def test_the_classifier_learns_and_its_best_epoch_is_kept(chain):
    out = chain.folder / "classifier"
    accuracies = runs.history(out, "eval_accuracy")[1:]
    results = launch.read_json(out / "all_results.json")
    assert len(accuracies) == len(list(out.glob("checkpoint-*"))) == 4
    assert results["eval_accuracy"] == max(accuracies) > 0.6
    assert runs.same_weights(
        out, out / f"checkpoint-{20 * (accuracies.index(max(accuracies)) + 1)}"
    )
    assert "macro F1" in chain.done.stdout and "so so" in chain.done.stdout
    notes = re.findall(r"note: (.*)", chain.done.stderr)
    assert [note for note in notes if not re.match("precision|.* rows also stands? in", note)] == []
    assert "pipeline_tag: text-classification" in (out / "README.md").read_text()
    assert "pipeline_tag: fill-mask" in (chain.folder / "bert" / "README.md").read_text()


@pytest.mark.parametrize(("name", "step", "last"), [("mlm", 3, 6), ("classifier", 60, 80)])
def test_resuming_is_exact(chain, tmp_path, name, step, last):
    first, checkpoint = chain.folder / name, chain.folder / name / f"checkpoint-{step}"
    done = on_two_ranks(
        *getattr(chain, name), "--output_dir", tmp_path, "--resume_from_checkpoint", checkpoint
    )
    assert "Resuming from" in done.stderr
    assert runs.same_weights(first / f"checkpoint-{last}", tmp_path / f"checkpoint-{last}")
    assert runs.same_weights(first, tmp_path)


def test_each_row_gets_the_stock_pipelines_answer_at_any_batch_size(chain, tmp_path, capsys):
    model, output = chain.folder / "classifier", tmp_path / "out.tsv"
    stock = pipeline("text-classification", model, top_k=None, truncation=True, device="cpu")
    scores = [{score["label"]: score["score"] for score in row} for row in stock(TEXTS)]
    expected = (
        [max(row, key=row.get) for row in scores],
        torch.tensor([[row[label] for label in sorted(tasks.WORDS)] for row in scores]),
    )
    assert len(set(expected[0])) > 1
    for size in (1, 5, 64):
        capsys.readouterr()
        actual = predicted(
            model, chain.test_file, output, "--per_device_eval_batch_size", size, "--json"
        )
        assert_same(actual, expected)
    counts = {label: expected[0].count(label) for label in tasks.WORDS}
    summary = {"rows": len(TEXTS), "rows_cut": 1, "predicted": counts}
    assert json.loads(capsys.readouterr().out) == summary
    command.main(flags(model, chain.test_file, output))
    assert output.read_text().splitlines() == ["label", *expected[0]]


@pytest.mark.parametrize(
    ("kind", "ranks", "slices"),
    [
        ("Bert", 2, 1),
        ("Bert", 2, 2),
        ("GPT2", 2, 2),
        pytest.param("MegatronBert", 4, 2, marks=pytest.mark.slow),
    ],
)
def test_several_ranks_predict_what_one_does(chain, tmp_path, kind, ranks, slices):
    model, output = chain.folder / "classifier", tmp_path / "out.tsv"
    if kind != "Bert":
        model = tasks.saved(
            tmp_path / "m", f"{kind}ForSequenceClassification", initializer_range=0.2
        )
    alone = predicted(model, chain.test_file, output, "--per_device_eval_batch_size", 1)
    output.unlink()
    more = ("--output_prob", "--mp_size", slices, "--per_device_eval_batch_size", 9)
    launch.run("predict", *flags(model, chain.test_file, output, *more), ranks=ranks).ok()
    assert_same(read(output), alone)


def test_a_classifier_is_evaluated_alone_as_its_run_evaluated_it(chain, tmp_path):
    done = launch.run(
        *("train", "--task", "classification", "--do_eval", "--output_dir", tmp_path, "--json"),
        *("--model_name_or_path", chain.folder / "classifier"),
        *("--validation_file", chain.folder / "dev.tsv"),
    ).ok()
    alone, run = (
        json.loads(done.stdout),
        launch.read_json(chain.folder / "classifier/all_results.json"),
    )
    assert alone["eval_confusion_matrix"] == run["eval_confusion_matrix"]
    assert alone["eval_loss"] == pytest.approx(run["eval_loss"], rel=1e-4)


def test_mistakes_are_refused_and_nothing_is_written(chain, tmp_path):
    model, output = chain.folder / "classifier", tmp_path / "out.tsv"
    pairs = tasks.write_tsv(tmp_path / "p.tsv", tasks.rows(3), ("label", "text_a", "text_b"))
    for words, message in (
        (flags(chain.folder / "bert", chain.test_file, output), "--task classification"),
        (flags(model, pairs, output), "trained on single texts"),
        (flags(model, pairs, pairs), "this is an input"),
        (flags(model, chain.test_file, output, "--block_size", 65), "only 64 positions"),
        (flags(model, chain.test_file, output)[:-2], "--output_file: it is missing"),
    ):
        with pytest.raises(UserError, match=message):
            command.main(words)
    assert [path.name for path in tmp_path.iterdir()] == ["p.tsv"]
