"""A model whose tokenizer adds a start token sees no sequence without one."""

import json
import signal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from hfgpt2.commands import eval as eval_command
from hfgpt2.data.order.blocks import RowBlocks
from hfgpt2.data.order.packing import pack_in_memory
from hfgpt2.data.order.steps import BatchPlan
from hfgpt2.data.store.encoder import Encoder
from hfgpt2.data.store.tokens import Tokens
from hfgpt2.inference.continuation import Continuation, Rules
from tests.support import answers, chats, corpora, faults, launch, runs, tiny

START, END = 1, 2
TEXTS = corpora.documents(12, words=30)


@pytest.fixture(scope="module")
def pieces():
    return chats.sentencepiece_style()


@pytest.fixture(scope="module")
def model(pieces, tmp_path_factory):
    folder = tmp_path_factory.mktemp("started")
    tiny.gpt2(bos_token_id=START, eos_token_id=END).save_pretrained(folder)
    pieces.save_pretrained(folder)
    return folder


@pytest.fixture
def file(tmp_path):
    return answers.write(tmp_path / "rows.jsonl", [{"text": text} for text in TEXTS])


def test_only_a_declared_start_token_counts(pieces, tokenizer):
    assert (Encoder(pieces).start_id, Encoder(tokenizer).start_id) == (START, None)
    like_bert = chats.sentencepiece_style()
    like_bert._special_tokens_map["bos_token"] = None
    assert (Encoder(like_bert).begin_ids, Encoder(like_bert).start_id) == ([START], None)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("packing", ["concatenate", "isolated"])
def test_every_sequence_begins_with_it_and_keeps_its_targets(packing, streaming, pieces, file):
    def batch(start_token):
        flags = {"packing": packing, "streaming": streaming, "start_token": start_token}
        corpus = corpora.load(file.parent, pieces, file, block_size=16, **flags)
        return next(corpus.train.steps(BatchPlan(0, 200, 1, 0, 1), 0)).batches[0]

    plain, ours = batch(False), batch(True)
    assert torch.equal(ours["labels"][:, 1:], plain["labels"][:, 1:])
    is_first = torch.zeros_like(ours["labels"], dtype=torch.bool)
    is_first[:, 0] = True
    if packing == "isolated":
        is_first = (ours["position_ids"] == 0) & (ours["labels"].roll(-1, 1) != -100)
    assert (plain["input_ids"][is_first] != START).any()
    assert torch.equal(ours["input_ids"], plain["input_ids"].masked_fill(is_first, START))


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 20)), min_size=1), st.integers(3, 12))
def test_an_isolated_document_that_lacks_it_gains_it(documents, block_size):
    words = iter(range(3, 10**6))
    bodies = [[next(words) for _ in range(size)] + [END] for _, size in documents]
    stored = [[START] * has + body for (has, _), body in zip(documents, bodies, strict=True)]
    ours = pack_in_memory(Tokens([np.concatenate(stored)]), block_size, END, START)
    whole = Tokens([np.concatenate([[START, *body] for body in bodies])])
    wanted = pack_in_memory(whole, block_size, END)
    assert [[run.tolist() for run in block] for block in ours] == [
        [[START, *run[1:]] for run in block] for block in wanted
    ]
    assert ours.skipped_tokens == 0


def test_the_cached_packing_follows_the_flag(pieces, tmp_path):
    np.array([5, 6, END, 7, END], np.uint16).tofile(path := tmp_path / "other.bin")
    for start_token, wanted in [(False, [5, 6, END, 7, END]), (True, [1, 5, 6, END, 1, 7, END])]:
        found = corpora.tokens_of(
            tmp_path, pieces, path, packing="isolated", start_token=start_token
        )
        assert found == wanted


def test_rows_of_tokens_get_it():
    blocks = RowBlocks(Tokens([np.arange(3, 11)]), 4, 4, START)
    assert corpora.flat(blocks) == [START, 4, 5, 6, START, 8, 9, 10]


def test_prepared_files_give_the_same_blocks(model, pieces, file, tmp_path):
    words = ["--train_file", file, "--tokenizer_name", model, "--validation_split_percentage", 0]
    launch.run("prepare", *words, "--output_dir", tmp_path / "p").ok()
    stored = np.fromfile(tmp_path / "p/train.bin", np.uint16).tolist()
    assert stored == [id_ for text in TEXTS for id_ in (*pieces(text)["input_ids"], END)]
    prepared, direct = (
        corpora.tokens_of(tmp_path, pieces, path) for path in (tmp_path / "p/train.bin", file)
    )
    assert prepared == direct != stored


@pytest.mark.parametrize("start_token", [True, False])
@pytest.mark.parametrize("stride", [16, 8])
def test_eval_scores_windows_that_begin_with_it(stride, start_token, model, pieces, file, capsys):
    words = f"--block_size 16 --stride {stride} --start_token {start_token} --json".split()
    eval_command.main(["--model_name_or_path", str(model), "--validation_file", str(file), *words])
    ids = [id_ for text in TEXTS for id_ in (*pieces(text)["input_ids"], END)]
    stock, losses = AutoModelForCausalLM.from_pretrained(model), []
    for at in range(0, len(ids) - 16 + stride, stride):
        window = torch.tensor([START if start_token else ids[at], *ids[at + 1 : at + 16]])
        own = torch.nn.functional.cross_entropy(
            stock(window[None]).logits[0, :-1], window[1:], reduction="none"
        )
        losses += own[max(15 - stride, 0) if at else 0 :].tolist()
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(np.mean(losses), abs=2e-6)


def test_a_window_that_slides_keeps_it(pieces):
    rules = Rules(pieces, frozenset(), (), 9, 8, START)
    assert Continuation(rules, [START, *range(10, 20)], [0]).window == [START, *range(15, 20)]


def _stop():
    faults.signal_after_step(1, signal.SIGTERM)


def test_a_run_that_began_without_it_resumes_without_it(model, file, tmp_path):
    whole, stopped = (
        runs.flags(model, file, tmp_path / name, "--max_steps", 3) for name in ("whole", "stopped")
    )
    launch.run(*stopped, "--start_token", "false", before=_stop)
    assert "--start_token was False" in launch.run(*stopped, "--start_token", "true").stderr
    assert "goes on that way" in launch.run(*stopped).ok().stderr
    launch.run(*whole, "--start_token", "false").ok()
    assert runs.same_weights(tmp_path / "whole", tmp_path / "stopped")
