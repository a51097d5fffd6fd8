"""The shapes of preference rows, and the tokens that they become."""

import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hfgpt2.data.conversations import Dialogue, Message
from hfgpt2.data.pairs import PairReader
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.resolve import resolve
from hfgpt2.settings.task import TaskSettings
from hfgpt2.tasks.choosing import with_chosen_task
from hfgpt2.tasks.dpo.pairs import ANSWER_BORDERS, SCORED, PairLoader, PairRows, sides_of
from hfgpt2.tasks.sft.batches import Layout
from hfgpt2.tasks.sft.rows import RowLoader
from hfgpt2.training.inputs import load_inputs
from tests.support import answers, chats, pairs

ASKED, GOOD, BAD = (
    {"role": role, "content": text}
    for role, text in (("user", "Q"), ("assistant", "good"), ("assistant", "bad"))
)
EARLIER = answers.messages([("Hi", "Hello")])
SHAREGPT = {"chosen": {"from": "gpt", "value": "good"}, "rejected": {"from": "gpt", "value": "bad"}}
TEXTS = {"chosen": "good", "rejected": "bad"}
WHOLE = {"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}
LONG = {side: EARLIER + turns for side, turns in WHOLE.items()}
ONE_TURN = (Message("user", "Q"),)
TWO_TURNS = (Message("user", "Hi"), Message("assistant", "Hello"), *ONE_TURN)


def read(row, prompt_column=None):
    return PairReader("utf-8", prompt_column)._shape(list(row), "line 1").read(row, "line 1")


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Q"} | TEXTS, "Q"),
        ({"question": "Q"} | TEXTS, ONE_TURN),
        ({"system": "S", "question": "Q"} | TEXTS, (Message("system", "S"), *ONE_TURN)),
        ({"prompt": [ASKED]} | TEXTS, ONE_TURN),
        ({"prompt": "Q", "chosen": GOOD, "rejected": BAD}, ONE_TURN),
        ({"prompt": [*EARLIER, ASKED], "chosen": [GOOD], "rejected": [BAD]}, TWO_TURNS),
        ({"conversations": [{"from": "human", "value": "Q"}]} | SHAREGPT, ONE_TURN),
        (LONG, TWO_TURNS),
        ({"prompt": "Q", "messages": LONG["chosen"]} | LONG, TWO_TURNS),
        ({"messages": WHOLE["chosen"]} | WHOLE, ONE_TURN),
        ({"prompt": [ASKED]} | WHOLE, ONE_TURN),
        ({"prompt": [ASKED]} | LONG, TWO_TURNS),
        ({"prompt": EARLIER} | WHOLE, TWO_TURNS),
    ],
)
def test_every_shape_gives_one_prompt_and_two_answers(row, prompt):
    assert read(row) == Dialogue(prompt, ("good", "bad"), "line 1")


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("Human: Q\n\nAssistant: yes", "Human: Q\n\nAssistant: yet", "Human: Q\n\nAssistant:"),
        ("It is so", "It is so dull", "It is"),
        ("yes", "no", ""),
    ],
)
def test_bare_texts_share_their_beginning(chosen, rejected, prompt):
    found = read({"chosen": chosen, "rejected": rejected})
    assert found.prompt == prompt
    assert [prompt + answer for answer in found.answers] == [chosen, rejected]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "chosen": "good"}, "needs 'chosen' and 'rejected'"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "no prompt before it"),
        ({"chosen": WHOLE["chosen"], "rejected": LONG["rejected"]}, "differ before their last"),
        ({"prompt": "Q", "chosen": [GOOD], "rejected": "bad"}, "one answer is text"),
        ({"prompt": "Q", "chosen": ["a", "b"], "rejected": ["c"]}, "a list of texts"),
        ({"chosen": 1, "rejected": 2}, "hold no text"),
    ],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        read(row)


def test_equal_and_empty_pairs_are_skipped_and_counted(model_dir, tmp_path, caplog):
    caplog.set_level(logging.INFO, "hfgpt2")
    good = pairs.rows(20)
    equal = [row | {"rejected": row["chosen"]} for row in good[:3]]
    file = answers.write(tmp_path / "pairs.jsonl", [*equal, good[0] | {"chosen": " "}, *good * 2])
    flags = {"model_name_or_path": model_dir, "train_file": file}
    for _ in ("tokenized", "cached"):
        caplog.clear()
        corpus = load_inputs(with_chosen_task(resolve(flags))).corpus
        assert "answers are equal: 3." in caplog.text and "line 4" in caplog.text
    train, held = corpus.train.blocks, corpus.validation
    assert len(train) + len(held) == 40
    assert not {row.group for row in train} & {row.group for row in held}
    answers.write(file, equal)
    with pytest.raises(UserError, match="no row has two different answers"):
        load_inputs(with_chosen_task(resolve(flags)))


WORDS = st.lists(st.sampled_from(answers.WORDS), min_size=1, max_size=14).map(" ".join)
TOKENIZER = chats.chatml()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    texts=st.lists(st.tuples(WORDS, WORDS, WORDS), min_size=1, max_size=3),
    is_chat=st.booleans(),
    block=st.integers(8, 80),
    layout=st.sampled_from([Layout(), Layout(line_tokens=30), Layout(packs=False)]),
)
def test_answers_have_instruction_tunings_tokens_after_one_prompt(texts, is_chat, block, layout):
    options = TaskSettings(), DataSettings(), TOKENIZER, block
    dialogues = [Dialogue(prompt, (f" {good}", f" 1 {bad}")) for prompt, good, bad in texts]
    dialogues = [each.as_chat() if is_chat else each for each in dialogues]
    alone = RowLoader(*options).encode(dialogues)
    examples = PairRows(PairLoader(*options).encode(dialogues), layout)
    batch = examples.batch(range(len(dialogues)))
    ids, borders = batch["input_ids"].flatten().numpy(), batch[ANSWER_BORDERS][1:-1].tolist()
    sides = [side for pair in examples for side in sides_of(pair)]
    for at, positions in enumerate(np.split(batch[SCORED].numpy(), borders)):
        tuned, rival, side = alone[at], alone[at ^ 1], sides[at]
        assert ids[positions + 1].tolist() == tuned.ids[tuned.is_target].tolist()
        prompt = min((each.ids[~each.is_target].tolist() for each in (tuned, rival)), key=len)
        assert ids[: positions[0] + 1][-len(prompt) :].tolist() == prompt
        assert len(side.ids) == len(prompt) + len(positions) <= block
    if not layout.line_tokens:
        assert ids.size <= PairRows.sizes(examples.rows.records, layout).most_tokens(3)
