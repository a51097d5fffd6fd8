"""From files of prompts and answers to batches."""

import csv
import json
import logging
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hfgpt2.data.conversations import find_shape
from hfgpt2.data.order.steps import BatchPlan
from hfgpt2.data.store.row_tokens import MaskedRow, RowTokens
from hfgpt2.errors import UserError
from hfgpt2.kernels.loss import IGNORED
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.resolve import resolve
from hfgpt2.tasks.choosing import with_chosen_task
from hfgpt2.tasks.sft import corpus as sft_corpus
from hfgpt2.tasks.sft.batches import Layout, count_tokens
from hfgpt2.tasks.sft.rows import RowLoader, hold_out
from hfgpt2.training.inputs import load_inputs
from tests.support import answers, chats, dataset_hub, launch, tiny


@pytest.fixture
def settings_for(model_dir, tmp_path):
    def settings_for(file=None, **flags):
        where = {"model_name_or_path": model_dir, "cache_dir": tmp_path / "cache"}
        given = where | ({"train_file": file} if file else {}) | {"do_train": True} | flags
        given["max_steps"] = 100
        return with_chosen_task(resolve(given))

    return settings_for


@pytest.fixture
def load(settings_for):
    return lambda file=None, **flags: load_inputs(settings_for(file, **flags))


def rows_of(examples):
    return [(row.ids.tolist(), row.is_target.tolist()) for row in examples]


def first_steps(corpus, count, start=0, position=None):
    return list(islice(corpus.train.steps(BatchPlan(0, 4, 1, 0, 1), start, position), count))


CHAT = "User: Q\nAssistant:[[ A<|endoftext|>]]"
TURNS = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
SHARED = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
SHAPES = {
    "plain": ({"prompt": "Q", "completion": "A"}, "Q[[A<|endoftext|>]]"),
    "alpaca": ({"instruction": "Q", "input": "", "output": "A"}, CHAT),
    "dolly": ({"instruction": "Q", "context": "C", "response": "A"}, CHAT.replace("Q", "Q\n\nC")),
    "question": ({"question": "Q", "answer": "A"}, CHAT),
    "messages": ({"id": "x", "messages": TURNS}, CHAT),
    "sharegpt": ({"id": "x", "conversations": SHARED}, CHAT),
}


@pytest.mark.parametrize("ending", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_in_each_format_chooses_the_task(shape, ending, load, tmp_path):
    (row, shown), path = SHAPES[shape], tmp_path / f"rows.{ending}"
    if ending == "jsonl":
        answers.write(path, [row] * 2)
    elif ending == "json":
        path.write_text(json.dumps([row] * 2, indent=2), encoding="utf-8-sig")
    elif ending == "parquet":
        pq.write_table(pa.Table.from_pylist([row] * 2), path)
    else:
        cells = [each if isinstance(each, str) else json.dumps(each) for each in row.values()]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([list(row), cells, cells])
    inputs = load(path)
    assert inputs.corpus.first_example == shown
    assert inputs.corpus.description["train_rows"] == 2
    assert bool(inputs.tokenizer.chat_template) == (shape != "plain")


@pytest.mark.parametrize(
    ("row", "flags", "task", "note"),
    [
        ({"prompt": "Q", "completion": "A"}, {}, "sft", "so this run uses --task sft"),
        ({"prompt": "Q", "completion": "A", "text": "QA"}, {}, "clm", "Add --task sft"),
        ({"prompt": "Q", "completion": "A", "text": "QA"}, {"task": "sft"}, "sft", None),
        ({"prompt": "Q", "completion": "A"}, {"text_column": "prompt"}, "clm", None),
        ({"prompt": "Q", "completion": "A"}, {"task": "clm"}, "clm", None),
        ({"a": "Q", "b": "A"}, {"prompt_column": "a", "completion_column": "b"}, "sft", None),
        ({"conversation": "Plain text."}, {}, "clm", None),
        ({"prompt": "Q"}, {}, "clm", None),
        ("Plain text.", {}, "clm", None),
    ],
)
def test_choosing_the_task(row, flags, task, note, settings_for, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    settings = settings_for(answers.write(tmp_path / "a.jsonl", [row] * 2), **flags)
    assert settings.task.task == task
    assert note in caplog.text if note else "--task" not in caplog.text


def test_a_run_from_before_rows_chose_their_task_goes_on_as_text(settings_for, tmp_path):
    rows = [{"question": "Two and two?", "answer": 4}] * 2
    file, other = (answers.write(tmp_path / name, rows) for name in ("a.jsonl", "b.jsonl"))
    record = launch.read_json(tiny.ROOT / "tests/released/version1/out/checkpoint-3/run.json")
    record["settings"]["train_file"] = [str(file)]
    (out := tmp_path / "out").mkdir()
    (out / "run.json").write_text(json.dumps(record))
    assert settings_for(file, output_dir=out).task.task == "clm"
    assert settings_for(file, output_dir=out, resume_from_checkpoint="false").task.task == "sft"
    assert settings_for(other, output_dir=out).task.task == "sft"


def test_a_weight_of_zero_in_a_file_makes_an_answer_context(load, tmp_path):
    turns = [TURNS[0], TURNS[1] | {"weight": 0}, *TURNS]
    corpus = load(answers.write(tmp_path / "a.jsonl", [{"messages": turns}])).corpus
    assert corpus.first_example == f"User: Q\nAssistant: A<|endoftext|>\n{CHAT}"


@pytest.mark.parametrize("streaming", [False, True])
def test_rows_on_the_hub_choose_the_task(streaming, load, tmp_path, monkeypatch):
    pq.write_table(pa.Table.from_pylist([SHAPES["messages"][0]] * 2), path := tmp_path / "rows")
    files = {"data/train-00000-of-00001.parquet": path.read_bytes()}
    with dataset_hub.serve_dataset("some/chats", files, monkeypatch, tmp_path):
        corpus = load(dataset_name="some/chats", streaming=streaming).corpus
    assert (corpus.first_example, corpus.description["streaming"]) == (CHAT, streaming)


def test_turns_that_nothing_answers_are_counted(load, tmp_path, caplog):
    corpus = load(
        answers.write(tmp_path / "a.jsonl", [{"messages": [*TURNS, TURNS[0]]}] * 3)
    ).corpus
    assert corpus.first_example == CHAT
    assert "skipped turns after a conversation's last answer: 3." in caplog.text


def test_bare_lists_of_messages_are_conversations(load, tmp_path):
    assert load(answers.write(tmp_path / "a.jsonl", [TURNS] * 2)).corpus.first_example == CHAT


def test_a_named_template_makes_plain_prompts_turns(load, tmp_path):
    inputs = load(answers.write(tmp_path / "a.jsonl", [SHAPES["plain"][0]]), chat_template="chatml")
    assert inputs.corpus.first_example.endswith("<|im_start|>assistant\n[[A<|im_end|>]]")
    assert inputs.config.vocab_size == tiny.VOCAB + 2


def test_cut_and_skipped_rows_are_counted_also_from_the_cache(load, tmp_path, caplog, monkeypatch):
    long = "a b c " * 40
    rows = [
        {"messages": TURNS},
        {"messages": [TURNS[0], TURNS[1] | {"content": " "}]},
        {"messages": TURNS * 9},
        {"messages": [TURNS[0] | {"content": long}, TURNS[1]]},
        {"messages": [TURNS[0], TURNS[1] | {"content": long}]},
    ]
    path = answers.write(tmp_path / "a.jsonl", rows)
    for _ in range(2):
        caplog.clear()
        inputs = load(path)
        assert "a.jsonl, line 2, message 2: the answer is empty): 1." in caplog.text
        assert "1 lost old turns; 1 lost the start of the prompt; 1 lost the end" in caplog.text
        assert inputs.corpus.description["train_rows_cut"] == 3
        assert inputs.tokenizer.chat_template
        ends = [row.ids[-1] == 0 for row in inputs.corpus.train.blocks]
        assert ends == [True, True, True, False]
        monkeypatch.setattr(RowLoader, "_write", None)


def test_the_cache_follows_what_changes_the_rows(load, tmp_path):
    path = answers.write(tmp_path / "a.jsonl", answers.conversations(6))
    changes = [{}, {"train_on_prompt": True}, {"chat_template": "alpaca"}, {"block_size": 16}]
    assert len({load(path, **flags).corpus.fingerprint for flags in changes}) == len(changes)


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"messages": TURNS}, {"messages": [{"role": "robot"}]}], {}, "line 2, message 1.*robot"),
        ([{"messages": [{"role": "robot", "content": "Q"}]}], {}, "line 1, message 1.*robot"),
        ([{"a": "Q", "b": "A"}], {"task": "sft"}, "--prompt_column and --completion_column"),
        ([{"prompt": "Q", "output": "A", "answer": "B"}], {}, "could be the answer"),
        ([{"prompt": "Q", "completion": ""}], {}, "no row has an answer"),
        ([{"prompt": "Q", "completion": "A"}] * 9, {"do_eval": True}, "have one prompt"),
        ([{"messages": TURNS}], {"task": "sft", "text_column": "x"}, "--text_column: --task sft"),
        ([{"messages": TURNS}], {"task": "clm", "train_on_prompt": True}, "belongs to --task sft"),
        ([{"messages": TURNS}], {"packing": "concatenate"}, "never lets a row see another"),
    ],
)
def test_refusals(rows, flags, message, load, tmp_path):
    with pytest.raises(UserError, match=message):
        load(answers.write(tmp_path / "a.jsonl", rows), **flags)


@given(st.lists(st.integers(0, 30), min_size=2).filter(lambda g: len(set(g)) > 1), st.floats(1, 99))
def test_rows_that_share_a_prompt_are_held_out_together(groups, share):
    rows = RowTokens.of([MaskedRow(np.ones(2), np.ones(2, bool), group) for group in groups])
    parts = hold_out(rows, DataSettings(validation_split_percentage=share), "rows")
    train, held = (part.records["group"].tolist() for part in parts)
    assert train
    assert held
    assert not set(train) & set(held)
    assert sorted(train + held) == sorted(groups)


def test_a_stream_holds_out_the_same_rows_and_resumes(load, tmp_path, monkeypatch):
    path = answers.write(tmp_path / "a.jsonl", answers.completions(80))
    whole, streamed = (load(path, do_eval=True, streaming=on).corpus for on in (False, True))
    assert rows_of(streamed.validation) == rows_of(whole.validation)

    monkeypatch.setattr(sft_corpus, "WINDOW_CHARACTERS", 300)
    streamed = load(path, do_eval=True, streaming=True).corpus
    draws = streamed.train.draws(BatchPlan(0, 4, 1, 0, 1), 0)
    epoch = [row for d in islice(draws, 30) if not d.position["epoch"] for row in d.shares[0]]
    held = {row.group for row in streamed.validation}
    every = [*whole.train.blocks, *whole.validation]
    assert sorted(rows_of(epoch)) == sorted(rows_of(r for r in every if r.group not in held))
    steps = first_steps(streamed, 25)
    again = first_steps(streamed, 18, 7, steps[6].position)
    for one, other in zip(steps[7:], again, strict=True):
        assert torch.equal(one.batches[0]["labels"], other.batches[0]["labels"])


def test_prepared_rows_are_the_same_rows(load, model_dir, tmp_path):
    path, folder = answers.write(tmp_path / "a.jsonl", answers.conversations(40)), tmp_path / "p"
    words = ["prepare", "--train_file", path, "--output_dir", folder, "--block_size", 64]
    launch.run(*words, "--tokenizer_name", model_dir, "--cache_dir", tmp_path / "other").ok()
    direct, prepared = load(path, do_eval=True), load(dataset_name=str(folder), do_eval=True)
    assert rows_of(prepared.corpus.train.blocks) == rows_of(direct.corpus.train.blocks)
    assert rows_of(prepared.corpus.validation) == rows_of(direct.corpus.validation)
    assert prepared.tokenizer.chat_template == direct.tokenizer.chat_template
    assert launch.read_json(folder / "train.bin.json")["version"] == 2

    for flags, message in [
        ({"block_size": 16}, "Raise --block_size"),
        ({"train_on_prompt": True}, "--train_on_prompt cannot change"),
        ({"chat_template": "alpaca"}, "--chat_template cannot change"),
    ]:
        with pytest.raises(UserError, match=message):
            load(dataset_name=str(folder), **flags)
    (folder / "train.bin.mask").write_bytes(b"\1")
    with pytest.raises(UserError, match="missing or cut off"):
        load(dataset_name=str(folder))


LAYOUTS = [Layout(), Layout(line_tokens=40), Layout(packs=False)]
_TEXTS = st.lists(st.sampled_from(["the", "a", " ", "\n\n", ":"]), min_size=1, max_size=4)
_TEXTS = _TEXTS.map("".join).filter(str.strip)
_EXCHANGES = st.lists(st.tuples(_TEXTS, _TEXTS), min_size=1, max_size=3)


def sequences_in(batch):
    """The ids and labels of what attention sees as one sequence, without padding."""
    for at, (ids, labels) in enumerate(zip(batch["input_ids"], batch["labels"], strict=True)):
        positions = batch["position_ids"][at] if "position_ids" in batch else torch.arange(len(ids))
        starts = (positions == 0).nonzero()[1:, 0]
        for own in zip(*(x.tensor_split(starts) for x in (ids, labels, positions)), strict=True):
            assert own[2].tolist() == list(range(len(own[2])))
            yield own[0].tolist(), own[1].tolist()


@pytest.mark.parametrize("end", [tiny.END, "<|im_end|>"])
def test_a_batchs_targets_are_the_answers_after_what_generation_feeds(end, settings_for):
    tokenizer = chats.gpt2_style() if end == tiny.END else chats.chatml()
    settings, shape = settings_for(), find_shape(["messages"], "")
    loader = RowLoader(settings.task, settings.data, tokenizer, 512)

    @given(st.lists(_EXCHANGES, min_size=1, max_size=4), st.sampled_from(LAYOUTS))
    def check(conversations, layout):
        talks = [answers.messages(exchanges) for exchanges in conversations]
        rows = loader.encode([shape.read({"messages": talk}, "") for talk in talks])
        batch = layout.collate([rows[at] for at in range(len(rows))])
        found = []
        for ids, labels in sequences_in(batch):
            is_target = np.array(labels) != IGNORED
            edges = np.flatnonzero(np.diff(is_target, prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2):
                assert labels[start:stop] == ids[start:stop]
                found.append((ids[:start], tokenizer.decode(ids[start:stop])))
        written = (lambda text: f" {text.strip()}") if end == tiny.END else str
        wanted = [
            (answers.fed(tokenizer, talk[:at]), written(talk[at]["content"]) + end)
            for talk in talks
            for at in range(1, len(talk), 2)
        ]
        assert sorted(found) == sorted(wanted)

        lengths, size = rows.records["length"].tolist(), batch["input_ids"].shape
        assert count_tokens(batch) == sum(lengths)
        assert all(map(int.__le__, size, layout.largest(lengths)))
        if layout == Layout():
            assert size == (1, sum(lengths))

    check()
