import torch

from hfgpt2.compat import block_checkpointing
from tests.support import tiny


def test_a_replaced_forward_is_checkpointed_once_with_our_help_and_not_without():
    model = tiny.gpt2().train()
    block_checkpointing.enable(model)
    block = model.transformer.h[0]
    assert block._gradient_checkpointing_func.keywords["use_reentrant"] is False

    def runs(wrap):
        calls = []
        block.forward = wrap(lambda hidden: calls.append(1) or hidden.sin().sin())
        block(torch.ones(3, requires_grad=True)).sum().backward()
        return len(calls)

    assert runs(lambda forward: lambda x: block_checkpointing.run(block, forward, x)) == 2
    assert runs(lambda forward: forward) == (2 if block_checkpointing._WRAPS_THE_CALL else 1)
