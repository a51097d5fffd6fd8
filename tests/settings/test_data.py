import pytest

from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"block_size": 1}, "--block_size"),
        ({"max_train_samples": 0}, "--max_train_samples"),
        ({"train_tokenizer": 100}, "at least 257"),
        ({"validation_split_percentage": 100}, "less than 100"),
        ({"dataset_name": "x", "train_file": ("a.txt",)}, "Drop one"),
        ({"dataset_config_name": "x"}, "Add --dataset_name"),
        ({"train_file": ("-",), "validation_file": ("-",)}, "only once"),
        ({"encoding": "klingon"}, "--encoding"),
        ({"encoding": "hex"}, "--encoding"),
    ],
)
def test_bad_values_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        DataSettings(**flags)


def test_any_data_flag_turns_the_sample_off():
    assert DataSettings().is_sample
    for flags in ({"train_file": ("a",)}, {"validation_file": ("a",)}, {"dataset_name": "a"}):
        assert not DataSettings(**flags).is_sample
