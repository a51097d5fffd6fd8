import copy
import inspect
import json
import logging
import pickle
from dataclasses import replace

import pytest
import torch
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module

from hfgpt2.errors import UserError
from hfgpt2.kernels.matmul import can_run
from hfgpt2.models.fast import forward as fast_forward
from hfgpt2.models.fast.apply import KernelChoice, apply_kernels, optimize
from tests.support import tiny
from tests.support.agreement import Allocations, assert_agree, batch, loss_and_gradients, sharpened

FAMILIES = pytest.mark.parametrize("family", [tiny.gpt2, tiny.gpt_neo])
ATTENTIONS = pytest.mark.parametrize("attention", ["flash", "sdpa", "eager"])
EVERYTHING = {"checkpointing": "selective", "fused_loss": True}


def pair(family=tiny.gpt2, config=None, **options):
    stock = sharpened(family(**config or {}))
    stock.set_attn_implementation("eager")
    return optimize(copy.deepcopy(stock), **options), stock


@pytest.fixture
def notes(caplog):
    fast_forward._note_once.cache_clear()
    caplog.set_level(logging.INFO, "hfgpt2")
    return caplog


@FAMILIES
@ATTENTIONS
@pytest.mark.parametrize("checkpointing", ["off", "selective", "full"])
@pytest.mark.parametrize("fused", [False, True])
def test_loss_and_gradients_match_stock(family, attention, checkpointing, fused, notes):
    options = {"attention": attention, "checkpointing": checkpointing}
    fast, stock = pair(family, **options, fused_kernels=fused, fused_loss=fused)
    assert_agree(loss_and_gradients(fast, batch()), loss_and_gradients(stock, batch()))
    assert "stock path" not in notes.text


@pytest.mark.parametrize(
    "config",
    [
        {"scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_weights": False},
        {"reorder_and_upcast_attn": True},
        {"tie_word_embeddings": False},
        {"n_inner": 50, "layer_norm_epsilon": 0.1},
        {"n_embd": 56, "n_head": 14},
        *(
            {"activation_function": name}
            for name in [
                "gelu",
                "gelu_fast",
                "gelu_pytorch_tanh",
                "relu",
                "silu",
                "prelu",
                "linear",
            ]
        ),
    ],
    ids=str,
)
def test_config_options_are_honoured(config):
    fast, stock = pair(config=config, **EVERYTHING)
    assert_agree(loss_and_gradients(fast, batch()), loss_and_gradients(stock, batch()))


@FAMILIES
@pytest.mark.parametrize("checkpointing", ["off", "selective", "full"])
@pytest.mark.parametrize("library", ["native", "onednn"])
def test_other_matmul_libraries_match_stock(family, checkpointing, library):
    if not can_run(library, torch.float32):
        pytest.skip(f"{library} does not run here")
    fast, stock = pair(family)
    choice = KernelChoice("tiled", checkpointing, fused_kernels=True, fused_loss=True)
    apply_kernels(fast, replace(choice, matmul=library))
    with torch.profiler.profile() as profile:
        actual = loss_and_gradients(fast, batch())
    assert_agree(actual, loss_and_gradients(stock, batch()))
    assert not {"aten::mm", "aten::addmm"} & {event.name for event in profile.events()}


@FAMILIES
@ATTENTIONS
@pytest.mark.parametrize("fused_kernels", [False, True])
def test_packed_documents_equal_the_same_documents_alone(family, attention, fused_kernels):
    fast, stock = pair(family, attention=attention, fused_kernels=fused_kernels)
    layout = [[25, 1, 14], [40], [3, 37]]
    inputs = batch(3, 40, layout)
    packed = fast(inputs["input_ids"], position_ids=inputs["position_ids"], use_cache=False).logits
    for ids, logits, lengths in zip(inputs["input_ids"], packed, layout, strict=True):
        alone = torch.cat([stock(document[None]).logits[0] for document in ids.split(lengths)])
        torch.testing.assert_close(logits, alone, atol=2e-5, rtol=0)


def test_neither_a_mask_of_ones_nor_the_default_cache_lets_documents_leak():
    fast, stock = pair()
    inputs = batch(1, 40, [[25, 15]])
    ids, positions = inputs["input_ids"], inputs["position_ids"]
    logits = fast.eval()(ids, position_ids=positions, attention_mask=torch.ones_like(ids)).logits
    torch.testing.assert_close(logits[:, 25:], stock(ids[:, 25:]).logits, atol=2e-5, rtol=0)


@ATTENTIONS
@pytest.mark.parametrize("checkpointing", ["selective", "full"])
def test_recomputation_uses_the_forward_masks(attention, checkpointing):
    options = {"config": {"dropout": 0.3}, "attention": attention, "fused_loss": True}
    plain, _ = pair(**options)
    recomputing, _ = pair(**options, checkpointing=checkpointing)
    expected = loss_and_gradients(plain, batch())
    assert_agree(loss_and_gradients(recomputing, batch()), expected, tolerance=0)
    assert loss_and_gradients(plain, batch(), seed=1)["loss"] != expected["loss"]


@pytest.mark.parametrize(
    ("family", "rate"),
    [(tiny.gpt2, rate) for rate in ["attn_pdrop", "resid_pdrop", "embd_pdrop"]]
    + [(tiny.gpt_neo, rate) for rate in ["attention_dropout", "resid_dropout", "embed_dropout"]],
)
def test_each_dropout_disturbs_training_as_much_as_in_stock_and_evaluation_not_at_all(family, rate):
    fast, stock = pair(family, {rate: 0.2})
    ids = batch(64)["input_ids"]
    with torch.no_grad():
        noisy_fast, noisy_stock = fast(ids).logits, stock(ids).logits
        clean = stock.eval()(ids).logits
        torch.testing.assert_close(fast.eval()(ids, use_cache=False).logits, clean)
    assert 0.95 < (noisy_fast - clean).std() / (noisy_stock - clean).std() < 1.05


@FAMILIES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_sixteen_bits_stay_close_to_fp32(family, dtype, autocast):
    fast, stock = pair(family, **EVERYTHING)
    fast.to(torch.float32 if autocast else dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        loss = fast(**batch()).loss
    (loss * 256).backward()
    assert loss.dtype == torch.float32
    actual = {"loss": loss} | {name: p.grad / 256 for name, p in fast.named_parameters()}
    tolerance = 0.05 if dtype == torch.bfloat16 else 0.006
    assert_agree(actual, loss_and_gradients(stock, batch()), tolerance)


def test_fused_loss_divides_by_the_given_count_and_predicts_in_evaluation():
    fast, stock = pair(fused_loss=True)
    inputs = batch()
    expected = stock(**inputs)
    targets = (inputs["labels"][:, 1:] != -100).sum()
    for count in 500, torch.tensor(500):
        output = fast(**inputs, num_items_in_batch=count)
        torch.testing.assert_close(output.loss, expected.loss * targets / 500)
    assert output.logits is None and output.predictions is None
    assert torch.equal(fast.eval()(**inputs).predictions, expected.logits.argmax(-1))


@pytest.mark.parametrize("count", [None, 0, 7])
def test_a_filler_batch_has_zero_loss_and_zero_gradients(count):
    fast, _ = pair(**EVERYTHING)
    inputs = batch() | {"labels": torch.full((2, 40), -100), "num_items_in_batch": count}
    assert not any(value.any() for value in loss_and_gradients(fast, inputs).values())


def test_frozen_weights_get_no_gradient_and_change_no_other():
    fast, stock = pair(**EVERYTHING)
    for model in fast, stock:
        model.transformer.wte.requires_grad_(False)
        model.transformer.h[0].requires_grad_(False)
    assert_agree(loss_and_gradients(fast, batch()), loss_and_gradients(stock, batch()))
    assert fast.lm_head.weight.grad is None


@FAMILIES
@pytest.mark.parametrize(
    ("padding", "scored", "falls_back"),
    [(slice(30, 40), False, False), (slice(30, 40), True, True), (slice(0, 9), False, True)],
)
def test_attention_masks_are_honoured(family, padding, scored, falls_back, notes):
    fast, stock = pair(family, **EVERYTHING)
    inputs = batch() | {"attention_mask": torch.ones(2, 40, dtype=torch.long)}
    inputs["attention_mask"][1, padding] = 0
    if not scored:
        inputs["labels"][1, padding] = -100
    for _ in range(2):
        assert_agree(loss_and_gradients(fast, inputs), loss_and_gradients(stock, inputs))
    assert notes.text.count("slower stock path") == falls_back


@FAMILIES
@pytest.mark.parametrize("use_cache", [True, False])
def test_generation_is_unchanged(family, use_cache):
    fast, stock = pair(family, **EVERYTHING)
    ids = batch(2, 12)["input_ids"]
    mask = torch.ones_like(ids)
    mask[0, :4] = 0
    options = {"attention_mask": mask, "max_new_tokens": 6, "use_cache": use_cache}
    assert torch.equal(fast.eval().generate(ids, **options), stock.eval().generate(ids, **options))


@FAMILIES
def test_other_inputs_and_outputs_are_the_stock_ones(family):
    fast, stock = pair(family)
    ids = batch()["input_ids"]
    for inputs in (
        {"input_ids": ids, "output_hidden_states": True, "output_attentions": True},
        {"input_ids": ids, "token_type_ids": ids.flip(1)},
        {"input_ids": ids, "position_ids": torch.arange(5, 45)[None]},
        {"input_ids": ids, "logits_to_keep": 1},
        {"input_ids": ids, "labels": ids},
        {"input_ids": ids, "return_dict": False},
        {"inputs_embeds": torch.randn(2, 5, 32)},
    ):
        torch.testing.assert_close(
            fast(**inputs, use_cache=False), stock(**inputs, use_cache=False)
        )
    assert fast.eval()(ids).keys() == stock.eval()(ids).keys()


def test_the_model_still_looks_saves_and_copies_like_a_stock_one(tmp_path):
    fast, stock = pair(**EVERYTHING)
    assert type(fast) is type(stock)
    assert inspect.signature(fast.forward) == inspect.signature(stock.forward)
    for name, model in ("fast", fast), ("stock", stock):
        model.save_pretrained(tmp_path / name)
    for file in "config.json", "model.safetensors":
        assert (tmp_path / "fast" / file).read_bytes() == (tmp_path / "stock" / file).read_bytes()
    assert json.loads((tmp_path / "fast/config.json").read_text())["use_cache"]
    expected = loss_and_gradients(stock, batch())
    for duplicate in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        assert_agree(loss_and_gradients(duplicate, batch()), expected)
    assert fast.lm_head.weight.grad is None


@FAMILIES
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_turning_everything_off_leaves_the_stock_model(family, attention):
    fast, _ = pair(family, **EVERYTHING)
    optimize(fast, attention=attention, fused_kernels=False)
    assert not any("forward" in vars(module) for module in fast.modules())
    assert fast.config._attn_implementation == (attention if family is tiny.gpt2 else "eager")


def test_a_replaced_head_is_used_and_mentioned(notes):
    fast, stock = pair(fused_loss=True)
    fast.lm_head = stock.lm_head = torch.nn.Linear(32, tiny.VOCAB)
    torch.testing.assert_close(fast(**batch()).loss, stock(**batch()).loss)
    assert "not fused" in notes.text


def test_other_models_keep_their_own_forward_pass(notes):
    class Doubled(transformers.GPT2LMHeadModel):
        def forward(self, input_ids):
            return super().forward(input_ids).logits * 2

    config = transformers.GPT2Config(**tiny.IDS, n_layer=1, n_embd=16, n_head=2)
    for model in Doubled(config), transformers.GPT2DoubleHeadsModel(config):
        optimize(model, checkpointing="full")
        assert "forward" not in vars(model) and model.transformer.gradient_checkpointing
        assert f"this is {type(model).__name__}" in notes.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention": "flash2"}, "one of flash, flash_attn"),
        ({"checkpointing": True}, "one of off, selective"),
        ({"attention": "flash_attn"}, "CUDA card.*--attention flash"),
        ({"fused_loss": True, "fused_kernels": False}, "fused_kernels=True"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        optimize(tiny.gpt2(), **options)


def test_another_librarys_wrapper_is_not_thrown_away():
    with pytest.raises(UserError, match="optimize first"):
        optimize(add_hook_to_module(tiny.gpt2(), ModelHook()))


def measure(model, inputs):
    with Allocations() as allocations:
        loss = model(**inputs, use_cache=False).loss
        kept = allocations.alive()
        loss.backward()
    model.zero_grad()
    return kept, allocations.peak


def test_memory_is_linear_in_length_with_dropout_where_stock_is_not():
    config = {"dropout": 0.1, "n_positions": 1024, "n_layer": 1}
    for model, linear in zip(pair(config=config, **EVERYTHING), [True, False], strict=True):
        short, long = (measure(model, batch(1, length))[1] for length in (256, 1024))
        assert (long <= 4 * short) == linear


@pytest.mark.parametrize(("checkpointing", "widths"), [("off", 16), ("selective", 10), ("full", 1)])
def test_each_block_keeps_only_what_its_checkpointing_mode_promises(checkpointing, widths):
    one, two = (
        pair(config={"dropout": 0.1, "n_layer": layers}, checkpointing=checkpointing)[0]
        for layers in (1, 2)
    )
    kept_bytes = measure(two, batch(8, 64))[0] - measure(one, batch(8, 64))[0]
    assert kept_bytes / (8 * 64 * 32 * 4) == pytest.approx(widths, abs=0.3)
