"""Batches and comparisons for checking a fast path against the stock model."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import tiny


def sharpened(model):
    """Fresh models attend almost uniformly and have zero biases, which would hide faults."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1)
    return model.train()


def batch(rows=2, length=40, documents=None):
    """`documents` lists the lengths within each row."""
    input_ids = torch.randint(tiny.VOCAB, (rows, length), generator=torch.manual_seed(1))
    result = {"input_ids": input_ids, "labels": input_ids.clone()}
    result["labels"][0, -3:] = -100
    if documents:
        positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in documents])
        result["labels"][positions == 0] = -100
        result["position_ids"] = positions
    return result


def loss_and_gradients(model, inputs, seed=0):
    model.zero_grad()
    torch.manual_seed(seed)
    loss = model(**inputs, use_cache=False).loss
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"loss": loss.detach()} | gradients


def assert_agree(actual, expected, tolerance=2e-5):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        error = (actual[name].float() - value).norm() / value.norm()
        assert error <= tolerance, f"{name} is off by {error:.2g}"


class Allocations(TorchDispatchMode):
    """Follows the storage that operators return: the largest, what is alive, and the peak."""

    def __init__(self):
        super().__init__()
        self.storages = {}
        self.largest = self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given = {storage.cdata for storage, _ in _storages((args, kwargs))}
        for storage, size in _storages(result):
            if storage.cdata not in given:
                self.storages[storage] = size
                self.largest, self.peak = max(self.largest, size), max(self.peak, self.alive())
        return result

    def alive(self):
        self.storages = {ref: size for ref, size in self.storages.items() if not ref.expired()}
        return sum(self.storages.values())


def _storages(values):
    from torch.multiprocessing.reductions import StorageWeakRef

    storages = [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
    return [(StorageWeakRef(storage), storage.nbytes()) for storage in storages]
