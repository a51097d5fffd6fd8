"""On a card, a speed-up that fails, differs or is slower steps aside, and a sound one is used."""

import logging
from dataclasses import replace
from functools import partial

import pytest
import torch

from hfgpt2.kernels import attention, loss, matmul, trial
from hfgpt2.models.fast import block as fast_block
from hfgpt2.models.fast.apply import apply_kernels, choose_kernels
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.settings.hardware import DTYPES
from hfgpt2.settings.resolve import resolve_settings
from hfgpt2.tasks.causal import CausalLM
from hfgpt2.training.engine.replay import Accumulator, Replay
from hfgpt2.training.engine.replay_trial import ReplayTrial
from hfgpt2.training.preparation import batch_format, checked_compiling
from hfgpt2.training.resume.start import Start
from tests.kernels.test_loss import compare, problem
from tests.support import tiny
from tests.support.agreement import assert_agree

pytestmark = pytest.mark.gpu
SHAPE, CARD = (2, 48), torch.device("cuda", 0)


@pytest.fixture
def notes(caplog):
    caplog.set_level(logging.INFO, "hfgpt2")
    return caplog


class Setup:
    def __init__(self, *flags, dropout=0.1, isolated=True, model=None):
        self.settings = resolve_settings(["--deepspeed", "zero2", *flags])
        dtype = DTYPES[self.settings.precision]
        self.model = (model or tiny.gpt2(dropout)).to(CARD, dtype).train()
        options = {"fused_loss": True, "planned_tokens": None, "isolated": isolated}
        self.kernels = choose_kernels(
            self.model.config, self.settings.kernels, device=CARD, dtype=dtype, **options
        )
        apply_kernels(self.model, self.kernels)
        self.ranks = Ranks(0, 1, CARD)
        self.form = batch_format(replace(self.kernels, graphed=True), CARD, SHAPE)

    def replay(self, micro_batches=10**6):
        where = self.settings, self.kernels, self.ranks, self.form
        return ReplayTrial(*where, tiny.VOCAB, 1, micro_batches).run(
            self.model, CausalLM(True).loss
        )

    def compiles(self):
        where = self.settings, self.model, self.kernels, self.ranks, SHAPE
        return checked_compiling(*where, Start({}, None)).compiled


def packed(rows, document, seed):
    ids = torch.randint(tiny.VOCAB, (rows, 40), generator=torch.Generator().manual_seed(seed))
    positions = (torch.arange(40) % document).repeat(rows, 1)
    return {"input_ids": ids, "labels": ids.clone(), "position_ids": positions}


def sums(accumulator, batches):
    accumulator.zero(torch.tensor(100.0), 4.0)
    for batch in batches:
        accumulator.add(batch)
    named = dict(enumerate(accumulator.gradients)) | {"loss": accumulator.loss}
    return {name: tensor.float().cpu() for name, tensor in named.items()}


@pytest.mark.parametrize("family", [partial(tiny.gpt2, 0.0), tiny.gpt_neo], ids=["gpt2", "neo"])
def test_graphs_serve_short_batches_and_any_number_of_documents(family):
    setup = Setup("--cuda_graphs", "true", model=family())
    batches = [packed(2, 17, 0), packed(1, 40, 1), packed(2, 2, 2), packed(2, 9, 3)]
    batches += [packed(2, 16, 4)]  # other borders, for the first one's graph
    replay = setup.replay()
    actual = sums(replay, map(setup.form.apply, batches))
    assert not replay._has_failed and len(replay._graphs) == 4
    assert_agree(actual, sums(Accumulator(setup.model, CausalLM(True).loss), batches), 0.03)


@pytest.mark.parametrize("isolated", [False, True])
def test_a_sound_graph_with_dropout_is_used(notes, isolated):
    assert Setup(isolated=isolated).replay(), notes.text
    assert "Replaying" in notes.text


@pytest.mark.parametrize("stale", ["input_ids", "labels", "position_ids", "cu_seq_lens_q"])
def test_a_stale_buffer_is_caught(monkeypatch, notes, stale):
    def replay(self, batch):
        graph, inputs = next(iter(self._graphs.values()))
        for name in inputs.keys() - {stale}:
            inputs[name].copy_(batch[name])
        graph.replay()

    monkeypatch.setattr(Replay, "replay", replay)
    model = tiny.gpt2(initializer_range=0.2)
    assert Setup("--cuda_graphs", "true", model=model).replay() is None
    assert "without a CUDA graph: it differs" in notes.text


@pytest.mark.parametrize("name", ["transformer.wte.weight", "transformer.h.1.mlp.c_fc.weight"])
def test_one_lost_gradient_is_caught(monkeypatch, notes, name):
    real = Replay.replay

    def replay(self, batch):
        real(self, batch)
        self.gradients[self.names.index(name)].zero_()

    monkeypatch.setattr(Replay, "replay", replay)
    assert Setup("--cuda_graphs", "true", dropout=0.0).replay() is None
    assert f"by 100% in the gradient of {name}" in notes.text


def test_a_graph_that_repeats_its_masks_is_caught(monkeypatch, notes):
    real = Replay.replay

    def replay(self, batch):
        torch.cuda.manual_seed(torch.cuda.initial_seed())
        real(self, batch)

    monkeypatch.setattr(Replay, "replay", replay)
    assert Setup("--cuda_graphs", "true").replay() is None
    assert "repeats its dropout masks" in notes.text


@pytest.mark.parametrize("only_in_capture", [False, True])
def test_the_run_goes_on_after_a_wait_that_no_graph_can_hold(notes, only_in_capture):
    def wait(_module, _inputs, output):
        if torch.cuda.is_current_stream_capturing() or not only_in_capture:
            output.sum().item()

    setup = Setup("--cuda_graphs", "true")
    setup.model.transformer.ln_f.register_forward_hook(wait)
    assert setup.replay() is None
    assert "without a CUDA graph: it fails" in notes.text
    plain = Accumulator(setup.model, CausalLM(True).loss)
    first, second = (sums(plain, [packed(2, 9, 0)])["loss"] for _ in range(2))
    assert first.isfinite() and first != second
    assert Setup("--cuda_graphs", "true").replay(), notes.text


def test_a_short_run_or_a_slow_graph_does_without(monkeypatch, notes):
    setup = Setup(dropout=0.0)
    assert setup.replay(micro_batches=1e-6) is None and "too short" in notes.text
    timings = iter([1e-3, 2e-3])
    monkeypatch.setattr(trial, "card_seconds", lambda *_: next(timings))
    assert setup.replay() is None and "slower here (2 ms against 1)" in notes.text


def test_compiled_blocks_pass_and_training_compiles_nothing_more(notes):
    torch.compiler.reset()
    setup = Setup("--torch_compile", "true", "--cuda_graphs", "true")
    assert setup.compiles(), notes.text
    with torch._dynamo.config.patch(error_on_recompile=True):
        replay = setup.replay()
        assert replay, notes.text
        sums(replay, [setup.form.apply(packed(1, 2, 0))])
    assert not replay._has_failed, notes.text


def wrong_block(part):
    return lambda *given: part(*given) * 1.2


def no_compiler(_part):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(("planted", "note"), [(wrong_block, "differs"), (no_compiler, "fails")])
def test_wrong_or_failing_compiled_code_steps_aside(monkeypatch, notes, planted, note):
    monkeypatch.setattr(fast_block, "compiled_once", planted)
    setup = Setup("--torch_compile", "true", isolated=False)
    batch = packed(2, 40, 0)["input_ids"].to(CARD)
    assert not setup.compiles() and f"without compiling: it {note}" in notes.text
    monkeypatch.delattr(fast_block, "compiled_once")
    assert setup.model(batch, labels=batch).loss.isfinite()


@pytest.fixture
def untried_loss():
    loss._card_softmax.cache_clear()
    yield
    loss._card_softmax.cache_clear()


@pytest.mark.usefixtures("untried_loss")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_triton_kernel_is_used(notes, dtype):
    assert loss._card_softmax(CARD, dtype, 211, 256) is loss._softmax_in_triton, notes.text


@pytest.mark.usefixtures("untried_loss")
def test_a_wrong_triton_kernel_steps_aside(monkeypatch, notes):
    real = loss._softmax_in_triton
    monkeypatch.setattr(loss, "_softmax_in_triton", lambda x, ids, size: real(x, ids // 2, size))
    compare(*problem(torch.float16, "cuda"), 0.003)
    assert "without the Triton loss kernel: it differs" in notes.text


def test_a_product_that_forgets_its_sum_steps_aside(monkeypatch, notes):
    monkeypatch.setattr(matmul, "_add_in_fp32", lambda _, left, right: (left @ right).float())
    monkeypatch.setattr(matmul, "_card_adds_in_fp32", matmul._card_adds_in_fp32.__wrapped__)
    monkeypatch.setattr(loss, "_MAX_CHUNK_TOKENS", 32)
    compare(*problem(torch.float16, "cuda"), 0.003)
    assert "straight into fp32: it differs" in notes.text


def test_wrong_cudnn_attention_steps_aside(monkeypatch, notes):
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("cuDNN is not tried on this card")
    monkeypatch.setattr(attention, "_TRIAL_SHAPE", (1, 64, 2))
    monkeypatch.setattr(attention, "_cudnn", lambda *given: 2 * attention._torch_flash(*given))
    attention.obstacle.cache_clear()
    best = attention.best_kernel(CARD, torch.bfloat16, 64, plain=True)
    attention.obstacle.cache_clear()
    assert best != "cudnn" and "without cuDNN's attention: it differs" in notes.text
