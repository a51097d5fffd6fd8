import datetime
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset, DatasetDict

from hfgpt2.data.read.python_rows import check_rows, stored_rows
from hfgpt2.data.store.cache import DataCache
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings

TEXTS = ["naïve\r\nline", "", None, '{"a": 1}']
ROWS = [{"text": text} for text in TEXTS]
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def stored(rows, folder, **flags):
    check_rows("train_data", rows)
    settings = DataSettings(**flags)
    path = stored_rows("train_data", rows, settings, DataCache(folder))
    return [json.loads(line) for line in path.read_text(settings.encoding).splitlines()]


@pytest.mark.parametrize(
    "rows",
    [
        TEXTS,
        ROWS,
        iter(TEXTS),
        np.array(TEXTS),
        pd.Series(TEXTS, dtype="string"),
        pd.DataFrame(ROWS, index=[7, 3, 3, 1]),
        Dataset.from_list(ROWS),
        Dataset.from_list(ROWS[::-1]).select([3, 2, 1, 0]),
    ],
)
def test_every_holder_gives_the_same_rows(rows, tmp_path):
    assert stored(rows, tmp_path) == ROWS


def test_cells_keep_their_values(tmp_path):
    frame = pd.DataFrame(
        {
            "label": pd.array([2**60 + 1, None], dtype="Int64"),
            "weight": [0.1, np.nan],
            "day": [datetime.date(2020, 1, 2), pd.NaT],
            "messages": [np.array(TURNS), TURNS],
        }
    )
    assert stored(frame, tmp_path) == [
        {"label": 2**60 + 1, "weight": 0.1, "day": "2020-01-02", "messages": TURNS},
        {"label": None, "weight": None, "day": None, "messages": TURNS},
    ]
    assert stored([TURNS], tmp_path) == [{"messages": TURNS}]
    assert stored(["é"], tmp_path, text_column="body", encoding="utf-16") == [{"body": "é"}]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("book.txt", "Give a path as train_file"),
        (Path("book.txt"), "Give a path as train_file"),
        (DatasetDict(train=Dataset.from_list(ROWS)), "Pick one split"),
        ({"a", "b"}, "sort it"),
        (3, "got a int"),
        ([], "no rows"),
        (["a", ("b", 1)], "row 2: expected a string.*got a tuple"),
        ([{"text": b"a"}], "row 1: it holds a bytes"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "several columns are named 'text'"),
    ],
)
def test_what_is_no_rows_is_named(rows, message, tmp_path):
    with pytest.raises(UserError, match=f"^train_data.*{message}"):
        stored(rows, tmp_path)
    assert not list(tmp_path.iterdir())


def test_another_format_is_refused_since_braces_would_be_learned(tmp_path):
    with pytest.raises(UserError, match="--input_format text"):
        stored(TEXTS, tmp_path, input_format="text")


def test_a_files_name_among_texts_is_pointed_out(text_file, tmp_path, caplog):
    stored([str(text_file)], tmp_path)
    assert "use train_file" in caplog.text
