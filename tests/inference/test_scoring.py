"""Each window's score equals the stock model's on that window alone."""

import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from hfgpt2.compat import onednn
from hfgpt2.data.order.windows import Window
from hfgpt2.errors import RunError
from hfgpt2.inference import scoring
from hfgpt2.inference.figures import Sums, sums_by_item
from hfgpt2.inference.scoring import WindowScore, prepare_scoring, score_windows
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.kernels import KernelSettings
from tests.support import tiny
from tests.support.kernels import DEVICES


def llama():
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**tiny.IDS, **shape, num_attention_heads=2))


@pytest.fixture(autouse=True)
def usual_allocator(monkeypatch):
    monkeypatch.setattr(scoring, "recycle_pages", lambda: None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("make", "fused", "packed"),
    [
        *itertools.product([tiny.gpt2, tiny.gpt_neo], [True], [False, True]),
        *[(tiny.gpt2, False, False), (llama, True, False)],
    ],
)
@torch.no_grad()
def test_any_batch_gives_the_stock_scores(monkeypatch, make, fused, packed, device):
    if packed := packed and device == "cpu" and onednn.is_available():
        monkeypatch.setattr(scoring, "without_gradients", lambda *_: "onednn")
    stock = make().eval()
    for weight in stock.parameters():
        weight.add_(torch.randn_like(weight), alpha=0.2)  # so that the context matters
    windows, expected = [], []
    for length, context in [(40, 1), (40, 30), (2, 1), (1, 1), (2, 1), (17, 16), (64, 5), (1, 1)]:
        ids = torch.randint(tiny.VOCAB, (length,))
        if length > 2:
            ids[-1] = stock(ids[None, :-1]).logits[0, -1].argmax()  # one right guess at least
        logits = stock(ids[None]).logits[0, context - 1 : -1]
        loss = F.cross_entropy(logits, ids[context:], reduction="sum").item()
        expected.append((loss, int((logits.argmax(-1) == ids[context:]).sum())))
        windows.append(Window(ids.numpy().astype(np.uint16), context, len(windows)))

    model, ranks = copy.deepcopy(stock).to(device), Ranks(0, 1, torch.device(device))
    kernels = prepare_scoring(model, KernelSettings(fused_kernels=fused), ranks)
    assert not packed or model.transformer.h[0].mlp.c_fc.weight is None
    for batch_tokens in (1, 80, 1000):
        scores = list(score_windows(model, kernels, windows, batch_tokens, ranks))
        assert [score.window.item for score in scores] == list(range(len(windows)))
        np.testing.assert_allclose([score[1:] for score in scores], expected, rtol=1e-4)


def test_windows_are_read_only_as_they_are_scored():
    model, ranks = tiny.gpt2().eval(), Ranks(0, 1, torch.device("cpu"))
    kernels = prepare_scoring(model, KernelSettings(), ranks)
    windows = (Window(np.arange(10), 1, item) for item in range(10**9))
    next(score_windows(model, kernels, windows, 20, ranks))
    assert next(windows).item == 3


def word_pieces():
    vocabulary = {"<unk>": 0, "▁naïve": 1, "▁café": 2, "</s>": 3}
    backend = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


@pytest.mark.parametrize("make", [tiny.tokenizer, word_pieces])
def test_bytes_are_those_of_the_text_wherever_windows_are_cut(make):
    tokenizer, text = make(), "naïve café naïve"
    ids = np.array([tokenizer.eos_token_id, *tokenizer(text).input_ids, tokenizer.eos_token_id])
    pairs = [WindowScore(Window(ids[: at + 1], at, 1), 1.0, 0) for at in range(1, len(ids))]
    ((_, sums),) = sums_by_item(pairs, tokenizer, tiny.VOCAB, whole_words=False)
    assert (sums.bytes, sums.tokens) == (len(text.encode()), len(ids) - 1)


def test_a_loss_that_is_no_number_is_an_error():
    with pytest.raises(RunError, match="diverged"):
        Sums(loss=float("nan"), guesses=1).figures()
