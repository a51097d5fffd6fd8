"""Each optimizer against another implementation of it, and the memory that it takes."""

from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hfgpt2.training.engine import optimizers
from hfgpt2.training.engine.optimizers import SM3, Adafactor

RATE = 0.01
STOCK_ADAFACTOR = partial(transformers.Adafactor, scale_parameter=False, relative_step=False)
SHAPES = st.lists(st.integers(1, 7), max_size=3).map(tuple)
PIECES = st.sampled_from([1, 10, 2**18])


def stepped(optimizer_class, shape, piece=2**18, decay=0.0, device="cpu"):
    """The change of a weight, and its state. Gradients swell and fade, so that some updates are
    clipped, and most are zero, as in an embedding."""
    random = torch.Generator().manual_seed(0)
    start = torch.randn(shape, generator=random).to(device)
    weight = torch.nn.Parameter(start.clone())
    optimizer = optimizer_class([{"params": [weight], "weight_decay": decay}], lr=RATE)
    with mock.patch.object(optimizers, "_CPU_PIECE_ELEMENTS", piece):
        for size in (1e-3, 0.0, 1.0, 1e-2, 30.0, 1.0):
            grad = torch.randn(shape, generator=random) * size
            grad = (grad * (torch.rand(shape, generator=random) < 0.4)).to(device)
            weight.grad = grad.clone()
            optimizer.step()
            assert torch.equal(weight.grad, grad)
    return weight.detach() - start, optimizer.state[weight]


@pytest.fixture(scope="module")
def reference_sm3():
    return pytest.importorskip("pytorch_optimizer").SM3


@given(SHAPES, PIECES, st.sampled_from([0.0, 0.3]))
@example((7, 5), 10, 0.3)
def test_adafactor_is_transformers_own(shape, piece, decay):
    change, state = stepped(Adafactor, shape, piece, decay)
    wanted, wanted_state = stepped(STOCK_ADAFACTOR, shape, decay=decay)
    torch.testing.assert_close(change, wanted, atol=1e-6, rtol=1e-5)
    torch.testing.assert_close(state, wanted_state, atol=0, rtol=1e-5)


@given(SHAPES, PIECES)
@example((7, 5), 10)
def test_sm3_is_the_reference_without_its_buffer(reference_sm3, shape, piece):
    change, state = stepped(SM3, shape, piece)
    wanted, wanted_state = stepped(reference_sm3, shape)
    del wanted_state["momentum_buffer"]
    torch.testing.assert_close(change, wanted, atol=1e-6, rtol=1e-5)
    assert state.keys() == wanted_state.keys()
    for key, value in wanted_state.items():
        torch.testing.assert_close(state[key].flatten(), value.flatten(), atol=0, rtol=1e-5)


def test_sm3_decays_weights_as_adamw_does():
    weights = [torch.nn.Parameter(torch.full((3, 2), 2.0)) for _ in range(2)]
    for weight, optimizer_class in zip(weights, (SM3, torch.optim.AdamW), strict=True):
        weight.grad = torch.ones(3, 2)  # the first step of either is the learning rate
        optimizer_class([weight], lr=0.1, weight_decay=0.5).step()
    torch.testing.assert_close(*weights)
    torch.testing.assert_close(weights[0], torch.full((3, 2), 1.8))


class LargestNewTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        def storages(values):
            found = (v.untyped_storage() for v in tree_leaves(values) if torch.is_tensor(v))
            return {storage.data_ptr(): storage.nbytes() for storage in found}

        given, result = storages((args, kwargs)), operator(*args, **kwargs or {})
        self.size = max([self.size, *(n for at, n in storages(result).items() if at not in given)])
        return result


@pytest.mark.parametrize(
    ("optimizer_class", "mebibytes"), [(Adafactor, 1), (SM3, 1), (STOCK_ADAFACTOR, 8)]
)
def test_no_state_or_temporary_is_as_large_as_the_weight(optimizer_class, mebibytes):
    weight = torch.nn.Parameter(torch.ones(4096, 512))
    weight.grad = torch.ones_like(weight)
    optimizer = optimizer_class([{"params": [weight], "weight_decay": 0.1}], lr=RATE)
    with LargestNewTensor() as largest:
        optimizer.step()
    assert largest.size == mebibytes * 2**20
    held = [value for value in optimizer.state[weight].values() if torch.as_tensor(value).dim()]
    assert sum(value.numel() for value in held) == 4096 + 512


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer_class", [Adafactor, SM3])
def test_a_card_agrees_with_the_cpu(optimizer_class):
    shape = (20_000, 512)  # two pieces
    change, _ = stepped(optimizer_class, shape, device="cuda")
    torch.testing.assert_close(change.cpu(), stepped(optimizer_class, shape)[0], atol=1e-5, rtol=0)
