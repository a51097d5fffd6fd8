"""The GPU decoder against Transformers' `generate`. All but its graphs also runs on a CPU."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hfgpt2 import optimize
from hfgpt2.errors import RunError
from hfgpt2.inference import gpu_engine, gpu_step, gpu_trial
from hfgpt2.inference.generation import Generator, choose_engine, generate_text
from hfgpt2.inference.gpu_engine import GpuEngine
from hfgpt2.inference.stock_engine import StockEngine
from hfgpt2.settings.commands.generation import DecodingSettings, SamplingSettings
from tests.support import generating, tiny
from tests.support.generating import PROMPTS, stock_ids, write

PLAIN = "the GPU decoder"
GRAPH, COMPILED = f"{PLAIN}, as a CUDA graph", f"{PLAIN}, as a compiled CUDA graph"
DRAWING = {"temperature": 1.5, "seed": 3}
LONG = {"max_new_tokens": 32, "min_new_tokens": 32}
EVERY_RULE = DRAWING | LONG | {"top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}
EVERY_RULE |= {"no_repeat_ngram_size": 2}
real_seconds = gpu_trial.seconds


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def equal_times(monkeypatch):
    monkeypatch.setattr(gpu_trial, "seconds", lambda *given: math.ceil(real_seconds(*given) / 1e3))


def assert_writes_as_stock(model, engine=None, prompts=PROMPTS, **sampling):
    """By default in batches of three, so that the fourth prompt waits for a slot."""
    engine = engine or GpuEngine(model, batch_size=3)
    actual, expected = (
        [(r.ids, r.text, r.finish, r.slides) for r in write(model, prompts, engine=e, **sampling)]
        for e in (engine, StockEngine(model, batch_size=4))
    )
    assert actual == expected
    return engine, expected


def generator_of(model, engine, **sampling):
    return Generator(engine, model, tiny.tokenizer(), SamplingSettings(**sampling))


def run(generator, prompts=PROMPTS, on_step=lambda _: None):
    rows = [generator.start(prompt, number) for number, prompt in enumerate(prompts)]
    generator.run(rows, lambda: on_step(rows))
    return [row.ids for row in rows]


@pytest.mark.parametrize(
    ("make", "config", "sampling"),
    [
        (generating.gpt2, {}, {}),
        (generating.gpt2, {}, DRAWING | {"top_k": 0, "top_p": 0.8, "no_repeat_ngram_size": 1}),
        (generating.gpt2, {"n_positions": 16}, EVERY_RULE),
        (generating.gpt2, {"vocab_size": 320}, DRAWING | {"repetition_penalty": 0.7}),
        (generating.gpt2, {"activation_function": "relu"}, {"no_repeat_ngram_size": 3}),
        (generating.gpt2, {"scale_attn_by_inverse_layer_idx": True}, {"no_repeat_ngram_size": 99}),
        (generating.gpt_neo, {}, {"repetition_penalty": 1.7}),
        (generating.gpt_neo, {"max_position_embeddings": 24}, DRAWING),
    ],
)
def test_it_writes_what_transformers_does(device, make, config, sampling):
    engine, _ = assert_writes_as_stock(make(**config).to(device), **LONG | sampling)
    assert engine.name == (GRAPH if device == "cuda" else PLAIN)


@pytest.mark.parametrize("rules", [{}, {"min_new_tokens": 6}, {"stop_strings": ("e", "t")}])
def test_texts_end_apart_and_leave_their_slots_to_others(device, rules):
    model = generating.gpt2(tie_word_embeddings=False)
    with torch.no_grad():  # It takes the place of a token that the first text has.
        model.lm_head.weight[0] = 1.01 * model.lm_head.weight[stock_ids(model, PROMPTS[0])[3]]
    prompts = [*PROMPTS, "", "Names", "for x in"]
    _, rows = assert_writes_as_stock(model.to(device), None, prompts, max_new_tokens=20, **rules)
    assert len({len(ids) for ids, *_ in rows}) > 1


def test_later_runs_may_be_larger_or_smaller(device):
    model = generating.gpt2(n_positions=300).to(device)
    ours, stock = (
        generator_of(model, kind(model, batch_size=3), max_new_tokens=9, **DRAWING)
        for kind in (GpuEngine, StockEngine)
    )
    for prompts in ["a"], PROMPTS, [tiny.prose(250)], ["b", "c"]:
        assert run(ours, prompts) == run(stock, prompts)
    assert ours.engine.name.startswith(PLAIN)


def test_text_streams_from_its_first_token(device):
    model, seen = generating.gpt2().to(device), []
    generator = generator_of(model, GpuEngine(model, batch_size=1), **LONG)
    run(generator, ["a"], lambda rows: seen.append(len(rows[0].ids)))
    assert seen == [1, 9, 17, 25, 32]


@pytest.mark.parametrize("sampling", [{"temperature": 0}, EVERY_RULE])
def test_scores_that_are_not_finite_give_an_error(device, sampling):
    model = generating.gpt2(tie_word_embeddings=False).to(device)
    model.transformer.wpe.weight.data[20] = math.nan  # past what the trial reads
    engine = GpuEngine(model, batch_size=3)
    with pytest.raises(RunError, match="finite"):
        write(model, ["a"], engine=engine, **LONG | sampling)
    assert engine.name.startswith(PLAIN)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("make", [tiny.gpt2, tiny.gpt_neo])
def test_rounding_in_16_bits_passes_the_trial(device, make, dtype):
    model = make().eval().to(device, dtype)
    engine = GpuEngine(model, batch_size=3)
    write(model, engine=engine, **EVERY_RULE)
    assert engine.name == (GRAPH if device == "cuda" else PLAIN)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tags = set()

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        self.tags.update(operator.tags)
        return operator(*args, **kwargs or {})


def test_after_the_trial_no_operator_reads_a_value_back():
    model = generating.gpt_neo()
    generator = generator_of(model, GpuEngine(model, batch_size=3), **EVERY_RULE)
    run(generator)
    with Operators() as seen:
        run(generator)
    assert seen.tags
    assert not seen.tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@pytest.mark.gpu
def test_the_card_is_waited_for_once_in_eight_tokens(monkeypatch):
    model, waits = generating.gpt2().cuda(), []
    generator = generator_of(model, GpuEngine(model, batch_size=4), **EVERY_RULE)
    first = run(generator)
    wait = torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits.append(wait(event)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert run(generator) == first
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1 + 32 // 8


def test_a_wrong_step_leaves_the_work_to_transformers(device, monkeypatch, caplog):
    functions = SimpleNamespace(**vars(gpu_step.F) | {"gelu": lambda x, **_: x.relu()})
    monkeypatch.setattr(gpu_step, "F", functions)
    engine, _ = assert_writes_as_stock(generating.gpt2().to(device))
    assert engine.name == "Transformers' forward pass"
    assert caplog.text.count("not using the GPU decoder: its results differ") == 1


def with_stale(batch, name, work):
    """Do the work on a copy of one of the batch's buffers, which no text will reach."""
    own = getattr(batch, name)
    if not hasattr(batch, "stale"):
        batch.stale = [each.clone() for each in own] if name == "caches" else own.clone()
    setattr(batch, name, batch.stale)
    try:
        return work()
    finally:
        setattr(batch, name, own)


@pytest.mark.parametrize("name", ["caches", "tokens", "lengths", "draws"])
def test_a_step_on_a_stale_buffer_steps_aside(device, name, monkeypatch, caplog):
    captured = gpu_trial.captured

    def capture_stale(batch, compiled):
        if device == "cpu":
            return lambda: with_stale(batch, name, batch.step)
        return with_stale(batch, name, lambda: captured(batch, compiled=compiled))

    monkeypatch.setattr(gpu_trial, "captured", capture_stale)
    monkeypatch.setattr(GpuEngine, "_repaid_forms", lambda *_: [gpu_engine._GRAPH])
    engine, _ = assert_writes_as_stock(generating.gpt2().to(device), **DRAWING)
    assert engine.name == PLAIN
    assert caplog.text.count("not using a CUDA graph: its results differ") == 1


@pytest.mark.gpu
def test_a_capture_that_fails_steps_aside(monkeypatch, caplog):
    def refuse_capture(*_):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("not here\nand more")

    model = generating.gpt2().cuda()
    model.lm_head.register_forward_hook(refuse_capture)
    assert assert_writes_as_stock(model, **LONG)[0].name == PLAIN
    assert "not using a CUDA graph: it failed with RuntimeError (not here)." in caplog.text


@pytest.fixture
def graphs(monkeypatch):
    """The choice among the forms, with plain steps for graphs. Each costs its `seconds`."""
    forms = SimpleNamespace(seconds={None: 3, False: 2, True: 1}, made=[])

    def captured(batch, compiled):
        forms.made.append(compiled)
        if isinstance(forms.seconds[compiled], Exception):
            raise forms.seconds[compiled]

        def step():
            return batch.step()

        step.compiled = compiled
        return step

    def seconds(step, _):
        return forms.seconds[getattr(step, "compiled", None)]

    monkeypatch.setattr(gpu_trial, "can_capture", lambda _: True)
    monkeypatch.setattr(gpu_trial, "captured", captured)
    monkeypatch.setattr(gpu_trial, "seconds", seconds)
    return forms


@pytest.mark.parametrize(
    ("tokens", "texts", "compiles", "names"),
    [
        (2, 1, None, [PLAIN, PLAIN]),
        (2, 100, None, [GRAPH, GRAPH]),
        (2, 10**6, None, [GRAPH, COMPILED]),  # once it has seen that the texts do not end at once
        (2, 10**6, False, [GRAPH, GRAPH]),
        (2, 1, True, [COMPILED, COMPILED]),
        (20, 1, None, [PLAIN, GRAPH]),
    ],
)
def test_only_enough_output_repays_a_graph_or_compiling(graphs, tokens, texts, compiles, names):
    model = generating.gpt2()
    engine = GpuEngine(model, batch_size=1, compiles=compiles)
    generator = generator_of(model, engine, max_new_tokens=tokens, temperature=0)
    generator.expect(texts)
    assert [run(generator, ["a"]) and engine.name for _ in names] == names
    assert len(graphs.made) == len(set(graphs.made))


@pytest.mark.parametrize(
    ("cost", "note"), [(4, "it is slower"), (RuntimeError("Failed to find C compiler."), "C comp")]
)
def test_compiling_that_fails_or_is_slower_is_tried_once(graphs, caplog, cost, note):
    model, graphs.seconds[True] = generating.gpt2(), cost
    engine = GpuEngine(model, batch_size=3, compiles=True)
    for _ in range(2):
        assert_writes_as_stock(model, engine)
    assert engine.name == GRAPH and caplog.text.count(note) == 1


@pytest.mark.gpu
def test_the_compiled_graph_writes_what_transformers_does():
    model = generating.gpt2().cuda()
    engine = choose_engine(model, DecodingSettings(torch_compile=True))
    assert assert_writes_as_stock(model, engine, **EVERY_RULE)[0].name == COMPILED


@pytest.mark.gpu
def test_trainings_sample_comes_from_it(caplog, tokenizer):
    model, calls = optimize(generating.gpt2(n_embd=256, n_layer=1).cuda()), []
    options = {"max_new_tokens": 32, "seed": 0, "stop_at_end": False}
    expected = generate_text(model, tokenizer, "The", fused_kernels=False, **options).text
    model.register_forward_hook(lambda *_: calls.append(1))
    assert generate_text(model, tokenizer, "The", **options).text == expected
    assert not calls and "not using" not in caplog.text
