import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hfgpt2.data.order.windows import slide, stretches
from hfgpt2.data.store.tokens import Tokens


@given(st.integers(0, 60), st.integers(0, 4), st.integers(3, 20), st.data())
def test_each_token_is_a_target_once_with_all_the_context_that_fits(count, lead, size, data):
    stride = data.draw(st.integers(1, size))
    total = lead + count
    windows = list(slide(Tokens([np.arange(lead, total)]), size, stride, range(lead)))
    targets = [int(id_) for ids, context in windows for id_ in ids[context:]]
    assert targets == [at for at in range(1, total) if stride < size or at % size]
    for ids, context in windows:
        assert ids.tolist() == list(range(ids[0], min(ids[0] + size, total)))
        assert context == (max(size - stride, 1) if ids[0] else 1) < len(ids)


def test_stretches_end_with_documents_and_with_rows():
    ids = np.array([5, 0, 6, 7, 8, 0, 9, 9])

    def cut(end_id, row_length=None):
        return [part.read(0, 9).tolist() for part in stretches(Tokens([ids], row_length), end_id)]

    assert cut(None) == [ids.tolist()]
    assert cut(0) == [[5, 0], [6, 7, 8, 0], [9, 9]]
    assert cut(None, row_length=4) == [[5, 0, 6, 7], [8, 0, 9, 9]]
