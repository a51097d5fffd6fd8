"""A run with a teacher learns what a plain loop over both stock models' full logits teaches."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import hfgpt2
from hfgpt2.data.order.steps import BatchPlan
from hfgpt2.errors import UserError
from hfgpt2.parallel.ranks import Ranks
from hfgpt2.publishing.card import card_text
from hfgpt2.settings.resolve import resolve
from hfgpt2.tasks.base import make_task
from hfgpt2.training.inputs import describe_model, load_inputs
from hfgpt2.training.preparation import checked_kernels, fast_model
from tests.support import answers, families, launch, plans, runs, tasks, tiny

TEMPERATURE, WEIGHT = 2.0, 0.7
MIX = {"distill_temperature": TEMPERATURE, "distill_weight": WEIGHT}
ROWS, HALVES = answers.completions(13), "--per_device_train_batch_size 2"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def saved(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return folder


def larger_gpt2(**changes):
    """Wider and deeper, with opinions, and with dropout that must stay off."""
    return tiny.gpt2(0.3, n_layer=3, n_embd=48, initializer_range=0.2, **changes)


@pytest.fixture(scope="module")
def teacher_dir(tmp_path_factory):
    return saved(larger_gpt2(), tmp_path_factory.mktemp("teacher"))


class PlainDistilling:
    def __init__(self, student, teacher):
        self.student, self.teacher = student, teacher.eval().requires_grad_(False)
        self.parameters, self.named_parameters = student.parameters, student.named_parameters

    def train(self):
        return self

    def __call__(self, input_ids, labels):
        kept = labels[:, 1:] != -100
        own, taught = (m(input_ids).logits[:, :-1][kept] for m in (self.student, self.teacher))
        softened = (own / TEMPERATURE).log_softmax(-1), (taught / TEMPERATURE).softmax(-1)
        soft = F.kl_div(*softened, reduction="batchmean") * TEMPERATURE**2
        hard = F.cross_entropy(own, labels[:, 1:][kept])
        return SimpleNamespace(loss=WEIGHT * soft + (1 - WEIGHT) * hard)


@pytest.mark.parametrize(
    ("student", "teacher", "given"),
    [
        ("gpt2", "gpt2", {}),
        ("llama", "qwen3", {}),
        ("gpt2", "capped", {}),
        ("gpt2", "gpt2", {"attention": "sdpa", "fused_kernels": False}),
        slow("scaled", "gpt2", {}),
        slow("gpt2", "gemma3", {"checkpointing": "full"}),
    ],
)
def test_loss_and_gradients_on_answers(student, teacher, given, tmp_path):
    stock = tiny.gpt2() if student == "gpt2" else families.build(student)
    wise = larger_gpt2() if teacher == "gpt2" else families.build(teacher, hidden_size=64)
    given = given | {
        "model_name_or_path": saved(stock, tmp_path / "student"),
        "teacher_name_or_path": saved(wise, tmp_path / "teacher"),
        "train_file": answers.write(tmp_path / "rows.jsonl", ROWS[:4]),
    }
    settings = resolve(given | MIX | {"task": "sft", "do_train": True, "use_cpu": True})
    inputs, ranks = load_inputs(settings), Ranks(0, 1, torch.device("cpu"))
    kernels = checked_kernels(settings, inputs, ranks, None)
    task = make_task(settings, inputs, kernels)
    task = task.made_ready(settings, inputs, SimpleNamespace(ranks=ranks))
    model = fast_model(settings, inputs, kernels).train()
    step = next(inputs.corpus.train.steps(BatchPlan(0, 4, 1, 0, 1), 0))
    loss = task.loss(model, step.batches[0], step.targets)
    wanted = PlainDistilling(stock, wise)(**answers.padded_batch(inputs.tokenizer, ROWS[:4])).loss
    loss.backward()
    wanted.backward()
    torch.testing.assert_close(loss, wanted)
    ours, theirs = ({n: p.grad for n, p in each.named_parameters()} for each in (model, stock))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


def flags(model, teacher, data, out, *more):
    own = [f"--{name}={value}" for name, value in MIX.items()]
    return runs.flags(model, data, out, "--teacher_name_or_path", teacher, *own, *more)


@pytest.mark.parametrize(
    ("form", "ranks", "more"),
    [
        ("text", None, f"{HALVES} --gradient_accumulation_steps 2"),
        ("rows", 2, f"{HALVES} --deepspeed zero3"),
        slow("text", 2, HALVES),
        slow("rows", 2, f"{HALVES} --deepspeed zero1"),
        slow("text", 2, f"{HALVES} --deepspeed zero2"),
        slow("rows", 2, f"{HALVES} --deepspeed zero3 --fused_kernels false --attention sdpa"),
    ],
)
def test_a_run_follows_the_plain_loop(form, ranks, more, model_dir, teacher_dir, tmp_path):
    tokenizer, out = AutoTokenizer.from_pretrained(model_dir), tmp_path / "out"
    if form == "text":
        (file := tmp_path / "text.txt").write_text(tiny.prose(4000))
        ids = tokenizer(file.read_text(), return_tensors="pt", verbose=False).input_ids[0]
        blocks = ids[: 40 * runs.BLOCK].view(-1, runs.GLOBAL_BATCH, runs.BLOCK)
        batches = [{"input_ids": each, "labels": each} for each in blocks]
    else:
        file = answers.write(tmp_path / "rows.jsonl", ROWS)
        batches = [answers.padded_batch(tokenizer, ROWS[at:][:4]) for at in range(0, 13, 4)] * 3
    words = flags(model_dir, teacher_dir, file, out, "--train_sampling_strategy", "sequential")
    launch.run(*words, *more.split(), ranks=ranks).ok()
    both = map(AutoModelForCausalLM.from_pretrained, (model_dir, teacher_dir))
    expected = tasks.plain_loop(PlainDistilling(*both), batches)
    runs.assert_follows(runs.trajectory(out), expected, runs.weights(model_dir))
    card = (out / "README.md").read_text()
    assert "Its teacher was a local model." in card and "--distill_weight | 0.7" in card
    assert str(teacher_dir) not in card


@pytest.mark.parametrize(
    "more", ["--lora_rank 4", slow("--deepspeed zero2 --precision bf16"), slow("--precision bf16")]
)
def test_a_run_resumes_exactly_and_only_with_its_teacher(more, dropout_model, text_file, tmp_path):
    teacher, out = saved(larger_gpt2(), tmp_path / "teacher"), tmp_path / "out"
    words = flags(dropout_model, teacher, text_file, out, "--save_steps", 5, *more.split())
    launch.run(*words).ok()
    again = ["--resume_from_checkpoint", out / "checkpoint-5", "--output_dir", tmp_path / "again"]
    launch.run(*words, *again).ok()
    assert runs.history(tmp_path / "again", "loss") == runs.history(out, "loss")
    saved(tiny.gpt2(), teacher)
    launch.run(*words, "--distill_weight", 1).refused("the teacher differs; --distill_weight was")


def test_from_python_the_validation_loss_is_the_students_own(model_dir, teacher_dir, tmp_path):
    given = {"model_name_or_path": model_dir, "teacher_name_or_path": teacher_dir, "use_cpu": True}
    run = hfgpt2.train(
        train_data=ROWS, validation_data=ROWS, output_dir=tmp_path, max_steps=2, **given
    )
    batch = answers.padded_batch(tiny.tokenizer(), ROWS)
    wanted = AutoModelForCausalLM.from_pretrained(run.output_dir)(**batch).loss.item()
    assert run.metrics["eval_loss"] == pytest.approx(wanted, abs=1e-4)


def test_a_teacher_that_does_not_suit_is_refused(model_dir, teacher_dir, text_file, tmp_path):
    other = tiny.tokenizer()
    other.add_tokens(["<new>"])
    foreign = saved(tiny.gpt2(vocab_size=len(other)), tmp_path / "foreign", other)
    short = saved(tiny.gpt2(n_positions=16), tmp_path / "short")
    (empty := tmp_path / "empty").mkdir()
    usual = {"model_name_or_path": model_dir, "train_file": text_file}
    for given, message in [
        ({"teacher_name_or_path": foreign}, "teacher_name_or_path .* differs .* '<new>'"),
        ({"teacher_name_or_path": short}, "Give --block_size 16"),
        ({"teacher_name_or_path": empty}, "^--teacher_name_or_path"),
        ({"teacher_name_or_path": None, "distill_weight": 1}, "needs a teacher"),
        ({"output_dir": teacher_dir}, "would replace its teacher"),
        ({"distill_weight": 1.5}, "out of range"),
        ({"distill_temperature": 0}, "out of range"),
        ({"label_smoothing_factor": 0.1}, "--label_smoothing_factor"),
        ({"task": "mlm"}, "belongs to --task clm"),
        ({"do_eval": True}, "nothing is trained"),
    ]:
        with pytest.raises(UserError, match=message):
            describe_model(resolve(usual | {"teacher_name_or_path": teacher_dir} | given))


def test_the_card_links_a_published_teacher():
    record = {"settings": {"teacher_name_or_path": "gpt2"}, "teacher": "openai-community/gpt2"}
    assert "teacher was [openai-community/gpt2](https://huggingface.co/" in card_text(record)


def test_a_plan_counts_the_teacher_whole_on_each_card():
    given = "--hardware 4xA100 --deepspeed zero3 --per_device_train_batch_size 8"
    alone, taught = (
        plans.report(given, more).given for more in ("", "--teacher_name_or_path gpt2-xl")
    )
    assert taught.memory.parts.weights - alone.memory.parts.weights == 2 * 1_557_611_200
    assert taught.speed.step_seconds > alone.speed.step_seconds
    assert alone.setup.fits_pipeline and not taught.setup.fits_pipeline
