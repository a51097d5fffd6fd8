"""`hfgpt2 eval` gives the figures of a plain loop over the stock model."""

import json
import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from hfgpt2.commands import eval as command
from hfgpt2.errors import UserError
from hfgpt2.inference import scoring
from hfgpt2.parallel import swap_space
from tests.support import launch, tiny

BLOCK = 32
TEXT = tiny.prose(900) + " naïve ☃"
ROWS = ["The for statement", "", "é\tx\x1b[2J", tiny.prose(200), f"one{tiny.END}two", "a"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    """A model whose guesses depend on the context, beside some data."""
    folder, model = tmp_path_factory.mktemp("eval"), tiny.gpt2()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    ids = torch.tensor(tokenizer(TEXT).input_ids[: 16 * BLOCK]).view(-1, BLOCK)
    for _ in range(60):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    write_rows(folder / "rows.jsonl", ROWS)
    return folder


@pytest.fixture(scope="module")
def stock(folder):
    """Each scored token's loss, and whether it is the first choice."""
    model = AutoModelForCausalLM.from_pretrained(folder / "model")

    @torch.no_grad()
    def score(ids, context=1):
        ids = torch.tensor(ids)
        logits = model(ids[None]).logits[0, context - 1 : -1]
        losses = F.cross_entropy(logits, ids[context:], reduction="none")
        return list(
            zip(losses.tolist(), (logits.argmax(-1) == ids[context:]).tolist(), strict=True)
        )

    return score


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    return path


def words(folder, file, *more):
    named = ("--model_name_or_path", folder / "model", "--block_size", BLOCK)
    return [*map(str, (*named, *(("--validation_file", folder / file) if file else ()), *more))]


@pytest.fixture
def run(folder, capsys, monkeypatch):
    monkeypatch.setattr(scoring, "recycle_pages", lambda: None)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def run(file, *more):
        command.main(words(folder, file, *more))
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in more else printed

    return run


def token_by_token(stock, ids, stride):
    """Each token in the first window that holds it, and does not begin with it."""
    starts = (max(-(-(at + 1 - BLOCK) // stride), 0) * stride for at in range(1, len(ids)))
    return [stock(ids[start : at + 1])[-1] for at, start in enumerate(starts, 1) if start < at]


def figures(scores):
    loss, accuracy = np.mean(scores, 0)
    return {"loss": loss, "perplexity": math.exp(loss), "accuracy": accuracy, "tokens": len(scores)}


def assert_has(results, expected):
    for key, value in expected.items():
        wanted = pytest.approx(value, rel=1e-5) if isinstance(value, float) else value
        assert results[key] == wanted, key


@pytest.mark.parametrize(("stride", "batch"), [(BLOCK, 1), (BLOCK, 5), (BLOCK - 1, 3), (7, 2)])
def test_blocks_and_sliding_windows(run, stock, tokenizer, stride, batch):
    ids = tokenizer(TEXT).input_ids
    results = run("text.txt", "--json", "--stride", stride, "--per_device_eval_batch_size", batch)
    scores = token_by_token(stock, ids, stride)
    assert_has(results, figures(scores))
    assert results["accuracy"] > 0.1 and results["precision"] == "fp32"
    if stride < BLOCK:
        size = len(TEXT.encode()) - len(tokenizer.decode(ids[:1]))
        bits = sum(loss for loss, _ in scores) / math.log(2)
        assert_has(results, {"tokens": len(ids) - 1, "bits_per_byte": bits / size})


def test_the_method_stands_beside_the_figures(run):
    printed = run("text.txt", "--stride", 8, "--max_eval_samples", 2)
    assert "windows of 32 tokens that move by 8" in printed and "the first 2; fp32" in printed
    assert f"tokens         {BLOCK - 1 + 8}\n" in printed


def test_a_score_for_each_row_in_order(run, folder, stock, tokenizer, tmp_path):
    results = run("rows.jsonl", "--json", "--per_document")
    scores = [token_by_token(stock, [0, *tokenizer(row).input_ids], BLOCK - 1) for row in ROWS]
    listed = results["per_document"]
    assert [row["document"] for row in listed] == [1, 2, 3, 4, 5, 6]
    for row, text, own in zip(listed, ROWS, scores, strict=True):
        assert_has(row, figures(own) if text else {"loss": None, "tokens": 0})
        assert text.startswith(row["text"])
    assert_has(results, figures([score for own in scores for score in own]))

    run("rows.jsonl", "--per_document", "--output_file", tmp_path / "scores.jsonl")
    assert list(map(json.loads, (tmp_path / "scores.jsonl").read_text().splitlines())) == listed
    table = run("rows.jsonl", "--per_document").partition("\n\n")[0]
    assert [line.count("\t") for line in table.split("\n")] == [6] * 7 and "\x1b" not in table


def test_a_row_without_the_column_keeps_its_place(run, tmp_path):
    (tmp_path / "gaps.jsonl").write_text('{"text": "a b"}\n{"id": 2}\n{"text": "c d"}\n{"id": 4}')
    listed = run(tmp_path / "gaps.jsonl", "--json", "--per_document")["per_document"]
    assert [row["text"] for row in listed] == ["a b", "", "c d", ""]


def test_the_documents_of_a_token_file_score_as_their_rows(run, tokenizer, tmp_path):
    rows = [ROWS[0], ROWS[3]]
    ids = [id_ for row in rows for id_ in (*tokenizer(row).input_ids, 0)]
    np.array(ids, np.uint16).tofile(tmp_path / "val.bin")
    from_tokens, from_rows = (
        run(file, "--json", "--per_document")["per_document"]
        for file in (tmp_path / "val.bin", write_rows(tmp_path / "rows.jsonl", rows))
    )
    assert from_tokens == from_rows


def test_the_records_of_a_fasta_file_are_its_documents(run, tmp_path):
    (tmp_path / "three.fasta").write_text(">a\nMKV\n>b\nLLAG\n>c\nW\n")
    results = run(tmp_path / "three.fasta", "--json", "--per_document", "--max_eval_samples", 2)
    assert [row["text"] for row in results["per_document"]] == ["\nMKV\n", "\nLLAG\n"]


def test_fasta_records_keep_their_ids(run, tmp_path, caplog):
    first, second = tmp_path / "a.fasta", tmp_path / "b.fa"
    first.write_text(f"\ufeff>sp|P1|A one\nMKV\n>empty\n;note\n> b\n{'LLAG' * 40}\n\nW\n>last\n")
    second.write_text(">\nW\n>c\nAC")
    flags = ("--per_document", "--validation_file", first)
    rows = run(None, *flags, second, "--json")["per_document"]
    assert [(row["id"], row["text"][:4]) for row in rows] == [
        *(("sp|P1|A", "\nMKV"), ("b", "\nLLA"), ("", "\nW\n"), ("c", "\nAC\n"))
    ]
    header, row, *_ = run(None, *flags).splitlines()
    assert header.endswith("\ttext\tid") and row.endswith("\tsp|P1|A")

    rows = run(None, *flags, write_rows(tmp_path / "r.jsonl", ["a"]), "--json")["per_document"]
    assert "id" not in rows[0] and "ids are listed only if" in caplog.text


def test_isolated_windows_stay_inside_their_documents(run, stock, tokenizer, tmp_path):
    rows = [ROWS[0], ROWS[3]]
    flags = ("--json", "--stride", 5, "--packing", "isolated")
    scores = [token_by_token(stock, [*tokenizer(row).input_ids, 0], 5) for row in rows]
    assert_has(
        run(write_rows(tmp_path / "rows.jsonl", rows), *flags), figures(scores[0] + scores[1])
    )


@pytest.mark.parametrize("streaming", [False, True])
def test_windows_cover_the_part_that_training_holds_out(run, folder, streaming):
    flags = ("--train_file", folder / "rows.jsonl", "--streaming", streaming, "--json")
    flags += ("--validation_split_percentage", 3, "--block_size", 64)
    assert_has(run(None, *flags, "--stride", 8), {"loss": run(None, *flags)["loss"]})


@pytest.mark.parametrize("ending", [".jsonl", ".txt"])
def test_last_word(run, stock, tokenizer, tmp_path, caplog, ending):
    lines = [line.split() for line in TEXT.splitlines() if len(line.split()) > 3]
    rows = [" ".join(line[:count]) for line in lines for count in range(2, len(line))]
    path = write_rows(tmp_path / f"rows{ending}", [row + " \n" for row in rows])
    if ending == ".txt":
        path.write_text("\n\n".join(rows), encoding="utf-8")
    scores = []
    for row in rows:
        ids, context = tokenizer(row).input_ids, tokenizer(row.rpartition(" ")[0]).input_ids
        scores.append(stock(ids[-BLOCK:], min(len(ids), BLOCK) - (len(ids) - len(context))))
    by_word = [(sum(loss for loss, _ in s), all(right for _, right in s)) for s in scores]
    expected = figures(by_word) | {"words": len(rows), "tokens": sum(map(len, scores))}
    assert_has(run(path, "--json", "--last_word"), expected)
    assert 0 < expected["accuracy"] < np.mean([s[0][1] or s[-1][1] for s in scores])
    assert "only the last 32 tokens are seen" in caplog.text


@pytest.mark.parametrize(
    ("file", "flags", "message"),
    [
        (None, [], "no data to score"),
        ("text.txt", ["--stride", 33], "skip tokens"),
        ("text.txt", ["--mp_size", 3], "2 attention heads do not divide among 3"),
        ("text.txt", ["--mp_size", 2], "this launch has 1"),
        ("text.txt", ["--stride", 0], "too small"),
        ("text.txt", ["--block_size", 65], "only 64 positions"),
        ("text.txt", ["--output_file", "scores"], "Add that flag"),
        ("text.txt", ["--last_word", "--stride", 4], "Drop --stride"),
        ("rows.jsonl", ["--last_word"], "rows.jsonl, row 3: --last_word needs some text, a space"),
        ("rows.jsonl", ["--per_document", "--output_file", "rows.jsonl"], "this is an input"),
    ],
)
def test_mistakes_are_refused_before_the_weights_are_read(
    run, folder, monkeypatch, file, flags, message
):
    monkeypatch.chdir(folder)
    monkeypatch.delattr(command, "load_served")
    with pytest.raises(UserError, match=message):
        run(file, *flags)


@pytest.mark.parametrize(("ranks", "slices"), [(3, 1), (4, 2)])
def test_ranks_share_the_rows_and_change_no_score(run, folder, ranks, slices):
    flags = ("--json", "--per_document", "--per_device_eval_batch_size", 1)
    alone = run("rows.jsonl", *flags)
    done = launch.run(
        "eval", *words(folder, "rows.jsonl", *flags, "--mp_size", slices), ranks=ranks
    )
    shared = json.loads(done.ok().stdout)
    assert_has(shared, {key: alone[key] for key in ("loss", "accuracy", "tokens", "bytes")})
    for row, expected in zip(shared["per_document"], alone["per_document"], strict=True):
        assert_has(row, expected)


def require_shards():
    """Runs in each rank: fail unless it holds half of each weight as it begins to score."""
    from hfgpt2.training import evaluation_only

    def checked(evaluate, engine, *arguments, **options):
        weights = [weight for weight in engine.parameters() if weight.ds_numel > 1000]
        assert all(2 * w.ds_tensor.numel() == w.ds_numel and not w.numel() for w in weights)
        return evaluate(engine, *arguments, **options)

    evaluation_only.evaluate_blocks = partial(checked, evaluation_only.evaluate_blocks)


@pytest.mark.parametrize(
    ("engine", "precision"),
    [
        ("zero2", None),
        ("zero3_offload", None),
        ("zero3", "bf16"),
        *(
            pytest.param(name, None, marks=pytest.mark.slow)
            for name in ("baseline", "zero1", "zero2_offload", "zero3", "zero3_nvme", "pipeline")
        ),
    ],
)
def test_do_eval_alone_gives_the_same_loss(run, folder, tmp_path, engine, precision):
    flags = ("--json", "--packing", "isolated", *(("--precision", precision) if precision else ()))
    ours = run("rows.jsonl", *flags)
    if engine == "zero3_nvme":
        if reason := swap_space.obstacle():
            pytest.skip(reason)
        flags += ("--nvme_path", tmp_path)
    done = launch.run(
        *("train", "--do_eval", "--deepspeed", engine, *words(folder, "rows.jsonl", *flags)),
        ranks=2,
        cwd=tmp_path,
        before=require_shards if "zero3" in engine else None,
    )
    theirs = json.loads(done.ok().stdout)
    assert theirs["eval_loss"] == pytest.approx(ours["loss"], rel=1e-3 if precision else 1e-6)
    assert theirs["eval_tokens"] == ours["tokens"]


@pytest.mark.slow
def test_do_eval_alone_takes_the_jsons_that_users_wrote(run, folder, tmp_path):
    expected = run("text.txt", "--json")["loss"]
    for path in sorted(tiny.shared_file("ds_configs").glob("*.json")):
        flags = words(folder, "text.txt", "--json", "--do_eval", "--deepspeed", path)
        done = launch.run("train", *flags, ranks=2, cwd=tmp_path).ok()
        assert json.loads(done.stdout)["eval_loss"] == pytest.approx(expected, rel=1e-6), path
