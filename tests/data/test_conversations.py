import json

import numpy as np
import pytest

from hfgpt2.data.conversations import Dialogue, EmptyAnswer, Message, find_shape
from hfgpt2.errors import UserError

PLACE = "rows.jsonl line 7"
ASKED = (Message("user", "Q"),)
EARLIER = (Message("system", "S"), Message("user", "q"), Message("assistant", "a", True), *ASKED)


def chat(*turns, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in turns]


def read(row, *columns, **options):
    return find_shape(row, PLACE, *columns, **options).read(row, PLACE, **options)


QA = chat(("user", "Q"), ("assistant", "A"))
LONG = [*chat(("system", "S"), ("user", "q"), ("assistant", "a")), *QA]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Q ", "completion": "A", "id": 1}, "Q "),
        ({" Prompt": "Q", "COMPLETION": "A"}, "Q"),
        ({"question": "Q", "answer": "A"}, ASKED),
        ({"instruction": "Q", "input": "", "output": "A", "text": "ready"}, ASKED),
        ({"instruction": "Q", "input": float("nan"), "output": "A", "history": []}, ASKED),
        ({"instruction": "Q", "context": "C", "response": "A"}, (Message("user", "Q\n\nC"),)),
        ({"instruction": "Q", "output": "A", "system": "S", "history": [["q", "a"]]}, EARLIER),
        ({"instruction": "Q", "output": "A", "system": "S", "history": '[["q", "a"]]'}, EARLIER),
        ({"messages": LONG, "prompt": "Q"}, EARLIER),
        ({"messages": json.dumps(LONG)}, EARLIER),
        ({"messages": repr(LONG)}, EARLIER),
        ({"messages": np.array(LONG)}, EARLIER),
        ({"messages": chat(("User", [{"type": "text", "text": "Q"}]), ("assistant", "A"))}, ASKED),
        ({"conversations": chat(("human", "Q"), ("gpt", "A"), keys=("from", "value"))}, ASKED),
        ({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, ASKED),
        ({"prompt": QA[:1], "completion": QA[1:]}, ASKED),
        ({"prompt": json.dumps(QA[:1]), "completion": "A"}, ASKED),
    ],
)
def test_every_shape_gives_its_prompt_and_answer(row, prompt):
    assert read(row) == Dialogue(prompt, ("A",), PLACE)


def test_answers_in_a_prompt_a_greeting_and_weight_0_are_context_alone():
    rows = [
        {"prompt": LONG[:-1], "completion": LONG[-1:]},
        {"messages": LONG[2:]},
        {"messages": [LONG[1], LONG[2] | {"weight": 0}, *QA]},
    ]
    assert not any(turn.learned for row in rows for turn in read(row).prompt)


def test_named_columns_references_and_numbers():
    assert read({"mr": "Q", "ref": 72}, "mr", "ref") == Dialogue("Q", ("72",), PLACE)
    for references in (["A", "B"], '["A", "B"]', {"text": ["A", "B"]}):
        assert read({"prompt": "Q", "references": references}).answers == ("A", "B")
    assert read({"prompt": "Q", "completion": '["A"]'}).answers == ('["A"]',)


def test_a_last_question_is_the_prompt_unless_an_answer_is_needed():
    row = {"messages": LONG[:-1]}
    assert read(row, needs_answer=False) == Dialogue(EARLIER, (), PLACE)
    assert read(row) == Dialogue(EARLIER[:2], ("a",), PLACE, unanswered=1)
    assert read(row).opening == read({"messages": LONG}).opening == "S\nq"
    assert read({"prompt": "Q"}, needs_answer=False) == Dialogue("Q", (), PLACE)


@pytest.mark.parametrize("columns", [["text"], ["prompt", "chosen", "rejected"], ["answer"]])
def test_other_rows_have_no_shape(columns):
    assert find_shape(columns, PLACE) is None


@pytest.mark.parametrize(
    ("row", "error", "complaint"),
    [
        ({"messages": chat(("user", "Q"), ("asistant", "A"))}, UserError, "message 2.*'asistant'"),
        ({"messages": [{"content": "Q"}]}, UserError, "message 1: it has no role"),
        ({"messages": [{"role": "user", "text": "Q"}]}, UserError, "no content"),
        ({"messages": chat(("user", [{"type": "image"}]))}, UserError, "image.*in place of text"),
        ({"messages": [QA[0], QA[1] | {"tool_calls": [1]}]}, UserError, "'tool_calls'"),
        ({"messages": "Hello"}, UserError, "in place of a list of messages"),
        ({"messages": chat(("user", "Q"), ("assistant", " "))}, EmptyAnswer, "message 2.*empty"),
        ({"messages": QA[:1]}, EmptyAnswer, "no assistant"),
        ({"prompt": "Q", "completion": None}, EmptyAnswer, "'completion' is empty"),
        ({"prompt": "", "completion": "A"}, UserError, "'prompt' is empty"),
        ({"instruction": "Q", "output": "A", "history": ["q"]}, UserError, "a pair"),
        ({"prompt": "Q", "output": "A", "answer": "B"}, UserError, "--completion_column"),
    ],
)
def test_a_bad_row_is_named_with_its_line(row, error, complaint):
    with pytest.raises(error, match=f"^{PLACE}.*{complaint}"):
        read(row)


def test_a_missing_column_lists_those_that_there_are():
    with pytest.raises(UserError, match=r"'mr', 'ref'.*--completion_column"):
        find_shape(["mr", "ref"], PLACE, "mr", "target")
