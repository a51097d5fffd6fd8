import pytest

from hfgpt2.commands import prepare
from hfgpt2.wording import counted


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ((0, "row"), "0 rows"),
        ((1, "row"), "1 row"),
        ((0.9999, "token"), "1 token"),
        ((1024, "row"), "1,024 rows"),
        ((1, "row is", "rows are"), "1 row is"),
        ((2, "row is", "rows are"), "2 rows are"),
    ],
)
def test_a_word_agrees_with_its_number(given, text):
    assert counted(*given) == text


def test_one_document_is_one_document(model_dir, text_file, tmp_path, capsys):
    prepare.main([*map(str, [model_dir, "--train_file", text_file, "--output_dir", tmp_path])])
    assert "train.bin: 1 document, " in capsys.readouterr().out
