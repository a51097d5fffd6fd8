import inspect
import shutil

import pytest
import torch

from hfgpt2.compat.zero_checkpoint import find_tag, load_tensors_only, read_weights
from hfgpt2.errors import UserError
from tests.support import zero_ranks


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_it_reads_the_engines_master_weights(stage):
    folder = zero_ranks.results()
    weights = {name: t.float() for name, t in read_weights(find_tag(folder / f"stage{stage}"))}
    torch.testing.assert_close(weights, torch.load(folder / f"stage{stage}.pt"), rtol=0, atol=0)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("keep", "message"), [(None, "2 ranks saved it"), (2000, "cut off")])
def test_a_missing_or_cut_rank_is_refused(tmp_path, stage, keep, message):
    tag = shutil.copytree(find_tag(zero_ranks.results() / f"stage{stage}"), tmp_path / "tag")
    file = next(tag.glob("*rank_1_*optim_states.pt"))
    file.write_bytes(file.read_bytes()[:keep]) if keep else file.unlink()
    with pytest.raises(UserError, match=message):
        dict(read_weights(tag))


def test_nothing_in_a_file_is_run(tmp_path):
    class Copier:
        def __reduce__(self):
            return shutil.copyfile, (str(tmp_path / "state.pt"), str(tmp_path / "ran"))

    torch.save({"weight": torch.ones(2), "extra": Copier()}, tmp_path / "state.pt")
    assert load_tensors_only(tmp_path / "state.pt")["weight"].sum() == 2
    assert not (tmp_path / "ran").exists()


def test_deepspeeds_own_reader_still_unpickles_freely():
    from deepspeed.utils import zero_to_fp32

    assert "weights_only=False" in inspect.getsource(zero_to_fp32.parse_optim_states)
