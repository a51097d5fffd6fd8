"""Every family, and some awkward strangers, give a plain loop's loss and gradients."""

import copy
import gc
import logging
import pickle
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from transformers import DataCollatorWithFlattening

import hfgpt2
from hfgpt2.errors import UserError
from hfgpt2.kernels.gating import SILU, TANH_GELU, gated
from hfgpt2.kernels.rms_norm import rms_norm
from hfgpt2.models.families import FAMILIES
from hfgpt2.models.fast import layers
from hfgpt2.models.fast.apply import apply_kernels, choose_kernels
from hfgpt2.models.fast.check import check_against_stock
from hfgpt2.models.fast.compile_check import require_sound_compiling
from hfgpt2.settings.kernels import KernelSettings
from tests.support import tiny
from tests.support.families import LISTED, STRANGERS, build
from tests.support.kernels import DEVICES

LENGTHS = [[9, 24, 7], [40]]


def batch_of(packed):
    ids = torch.randint(tiny.VOCAB, (2, 40), generator=torch.Generator().manual_seed(1))
    lengths = LENGTHS if packed else [[40], [40]]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    labels = ids.masked_fill(positions < (4 if packed else 1), -100)
    batch = {"input_ids": ids, "labels": labels} | ({"position_ids": positions} if packed else {})
    return batch, [n for row in lengths for n in row]


def plain_loop(model, batch, lengths):
    """Each document alone, on Transformers' own code."""
    pieces = zip(*(batch[n].flatten().split(lengths) for n in ("input_ids", "labels")), strict=True)
    total = sum(
        F.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
        for ids, labels in pieces
    )
    return total / (batch["labels"] != -100).sum()


def assert_same_gradients(model, stock):
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        if theirs.grad is not None or ours.grad is not None:
            torch.testing.assert_close(ours.grad.cpu(), theirs.grad, rtol=2e-3, atol=2e-5, msg=name)


def chosen(model, device="cpu", isolated=False, dtype=torch.float32, **settings):
    where = {"device": device, "dtype": dtype}
    options = {"fused_loss": True, "planned_tokens": None, "isolated": isolated}
    choice = choose_kernels(model.config, KernelSettings(**settings), **where, **options)
    check_against_stock(model.config, choice, **where)
    return choice


def test_every_family_is_tried():
    assert {build(name).config.model_type for name in LISTED} | {"gpt2", "gpt_neo"} == {*FAMILIES}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", [*LISTED, *STRANGERS])
def test_loss_and_gradients_are_a_plain_loops(name, packed, device, caplog):
    stock = build(name)
    model, (batch, lengths) = copy.deepcopy(stock).to(device), batch_of(packed)
    left, can_pack = STRANGERS[name][2:] if name in STRANGERS else ((), True)
    if packed and not can_pack:
        with pytest.raises(UserError, match="see each other"):
            chosen(model, device, isolated=True)
        return
    with caplog.at_level(logging.WARNING):
        choice = chosen(model, device, packed, checkpointing="selective" if packed else "off")
    assert not choice.stock and choice.stock_parts == left
    assert caplog.text.count("goes without") == len(left)
    apply_kernels(model, choice)
    output = model(**{k: v.to(device) for k, v in batch.items()}, use_cache=False)
    assert (output.logits is None) == ("loss" not in left)
    expected = plain_loop(stock, batch, lengths)
    assert output.loss.item() == pytest.approx(expected.item(), rel=1e-5)
    output.loss.backward()
    expected.backward()
    assert_same_gradients(model, stock)


def test_the_experts_own_loss_is_kept():
    stock, (batch, _) = build("mixtral", output_router_logits=True), batch_of(False)
    choice = chosen(stock)
    assert choice.stock_parts == ("loss",)
    apply_kernels(model := copy.deepcopy(stock), choice)
    ours, theirs = model(**batch), stock(**batch)
    assert theirs.aux_loss > 0 and ours.loss.item() == pytest.approx(theirs.loss.item(), rel=1e-5)
    ours.loss.backward()
    theirs.loss.backward()
    assert_same_gradients(model, stock)


def test_a_wrong_layer_stays_on_stock_code(monkeypatch, caplog):
    monkeypatch.setattr(layers, "rms_norm", lambda x, weight, eps: 1.01 * rms_norm(x, weight, eps))
    assert chosen(build("llama")).stock_parts == ("layers",)
    assert "goes without fused layers: it differs" in caplog.text


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LISTED)
def test_the_check_passes_in_bf16(name, device):
    if device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs a card with bf16")
    assert not chosen(build(name), device, True, torch.bfloat16).stock_parts


@pytest.mark.parametrize("checkpointing", ["off", "selective", "full"])
@pytest.mark.parametrize("name", ["qwen3", "gemma3", "neox"])
def test_autocast_and_checkpointing(name, checkpointing):
    stock, (batch, lengths) = build(name), batch_of(True)
    model = hfgpt2.optimize(copy.deepcopy(stock), checkpointing=checkpointing, fused_loss=True)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    plain_loop(stock, batch, lengths).backward()
    ours, theirs = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, stock))
    assert (ours - theirs).norm() < 0.06 * theirs.norm()


def kept_bytes(model, batch):
    """Of the tensors that are alive between the forward and the backward pass."""
    gc.collect()  # or earlier garbage would count as freed
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = model(**batch, use_cache=False).loss
        gc.collect()
    loss.backward()
    return sum(event.self_cpu_memory_usage for event in profile.key_averages())


def test_each_level_keeps_less():
    stock, (batch, _) = build("llama"), batch_of(False)
    kept = [kept_bytes(stock, batch)]
    for level in ("off", "selective", "full"):
        kept.append(kept_bytes(hfgpt2.optimize(copy.deepcopy(stock), checkpointing=level), batch))
    assert kept == sorted(set(kept), reverse=True)
    # Full checkpointing that is turned on later, as by trl, keeps no more than our own.
    model = hfgpt2.optimize(copy.deepcopy(stock), checkpointing="selective")
    layers_before = kept_bytes(model, batch)
    hfgpt2.models.fast.apply.block_checkpointing.enable(model)
    assert kept_bytes(model, batch) < min(layers_before, 1.1 * kept[-1])


@pytest.mark.parametrize("name", ["llama", "gemma3", "bigcode"])
@torch.no_grad()
def test_other_calls_and_copies_stay_stock(name):
    stock = build(name).eval()
    model = hfgpt2.optimize(copy.deepcopy(stock), fused_loss=True)
    ids, mask = batch_of(False)[0]["input_ids"][:, :20], torch.ones(2, 20, dtype=torch.long)
    mask[0, :6] = 0
    options = {"attention_mask": mask, "max_new_tokens": 8, "do_sample": False}
    expected = stock.generate(ids, **options)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(each.generate(ids, **options), expected)
    assert model.config.to_json_string() == stock.config.to_json_string()


@pytest.mark.parametrize("make", [tiny.gpt2, tiny.gpt_neo, lambda: build("qwen2")])
def test_a_trainer_that_calls_the_trunk_gets_our_attention(make, monkeypatch):
    """As trl does: with right padding, and with the head and the loss on its own side."""
    from hfgpt2.kernels.attention import KERNELS

    stock, calls = make().train(), []
    for layer in stock.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    model = hfgpt2.optimize(copy.deepcopy(stock))
    for name, kernel in KERNELS.items():
        monkeypatch.setitem(KERNELS, name, lambda *given, k=kernel: calls.append(1) or k(*given))
    ids, mask = batch_of(False)[0]["input_ids"], torch.ones(2, 40, dtype=torch.long)
    mask[0, 25:] = 0
    ours, theirs = (
        each.base_model(ids, attention_mask=mask, use_cache=False).last_hidden_state[mask == 1]
        for each in (model, stock)
    )
    assert len(calls) == 2
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    # Where the padding is scored, all of the call is stock.
    losses = [each(ids, attention_mask=mask, labels=ids).loss.item() for each in (model, stock)]
    assert len(calls) == 2 and losses[0] == pytest.approx(losses[1], rel=1e-5)
    # And without padding, as Transformers' collator packs rows.
    rows = [ids[0, :25], ids[1]]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    packed = collate([{"input_ids": row.tolist()} for row in rows])
    del packed["labels"]
    ours = model.base_model(**packed, use_cache=False).last_hidden_state
    assert len(calls) == 4
    torch.testing.assert_close(ours[0], theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), DEVICES[1]])
@pytest.mark.parametrize(("name", "packed"), [("llama", False), ("gemma3", True)])
def test_compiled_blocks(name, packed, device):
    stock, (batch, lengths) = build(name), batch_of(packed)
    model = copy.deepcopy(stock)
    choice = replace(chosen(model, device, packed, checkpointing="selective"), compiled=True)
    apply_kernels(model, choice)
    if device == "cuda":
        where = {"device": torch.device(device), "dtype": torch.float32}
        require_sound_compiling(model, choice, (2, 40), **where, autocast=False, must_pay=False)
    model.to(device)(**{k: v.to(device) for k, v in batch.items()}).loss.backward()
    plain_loop(stock, batch, lengths).backward()
    assert_same_gradients(model, stock)


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm_gradients(offset):
    values, weight = (
        torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((2, 3, 8), 8)
    )
    expected = F.rms_norm(values, (8,), weight + offset, 1e-3)
    torch.testing.assert_close(rms_norm(values, weight, 1e-3, offset), expected)
    assert torch.autograd.gradcheck(rms_norm, (values, weight, 1e-3, offset))


@pytest.mark.parametrize("activation", [SILU, TANH_GELU])
def test_gating_over_several_pieces(activation):
    gate, up, incoming = (torch.randn(3, 70_001, requires_grad=True) for _ in range(3))
    ours, theirs = gated(gate, up, activation), activation.forward(gate) * up
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, (gate, up), incoming) for y in (ours, theirs))
    )
