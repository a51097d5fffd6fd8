"""`chat`, `generate` and `eval` on instructions and conversations, against stock Transformers."""

import io
import json
import os
import sys
from contextlib import redirect_stdout
from itertools import pairwise

import pytest
import sacrebleu
import torch
import torch.nn.functional as F

import hfgpt2
from hfgpt2.commands import chat, generate
from hfgpt2.commands import eval as eval_command
from hfgpt2.errors import UserError
from hfgpt2.inference import scoring
from hfgpt2.inference.continuation import Continuation
from tests.support import chats, generating, launch, tiny

GREEDY = ("--temperature", 0, "--max_new_tokens", 8)


def turns(*texts, system=None):
    roles = ["user", "assistant"] * len(texts)
    first = [("system", system)] if system else []
    return [{"role": r, "content": c} for r, c in [*first, *zip(roles, texts, strict=False)]]


class Stock:
    """A saved model with a ChatML template, and what Transformers makes of it."""

    def __init__(self, folder):
        self.folder, self.tokenizer = folder, chats.chatml()
        self.end = self.tokenizer.convert_tokens_to_ids("<|im_end|>")
        self.model = generating.gpt2(vocab_size=len(self.tokenizer), n_positions=256)
        self.save()

    def save(self):
        self.model.save_pretrained(self.folder)
        self.tokenizer.save_pretrained(self.folder)

    def ids(self, prompt):
        if not isinstance(prompt, str):
            options = {"tokenize": False, "add_generation_prompt": True}
            prompt = self.tokenizer.apply_chat_template(prompt, **options)
        return self.tokenizer(prompt).input_ids

    def new_ids(self, prompt, **options):
        ids, ends = (
            torch.tensor([self.ids(prompt)]),
            [0] if isinstance(prompt, str) else [0, self.end],
        )
        options = {"max_new_tokens": 8, "eos_token_id": ends, "pad_token_id": 0} | options
        whole = self.model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return whole[0, ids.shape[1] :].tolist()

    def answer(self, prompt, **options):
        ends = [0] if isinstance(prompt, str) else [0, self.end]
        return self.tokenizer.decode([n for n in self.new_ids(prompt, **options) if n not in ends])

    @torch.no_grad()
    def losses(self, prompt, answer):
        lead = self.ids(prompt)
        ids = torch.tensor(lead + self.ids(answer) + [0 if isinstance(prompt, str) else self.end])
        logits = self.model(ids[None]).logits[0, len(lead) - 1 : -1]
        return F.cross_entropy(logits, ids[len(lead) :], reduction="none")


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return Stock(tmp_path_factory.mktemp("chatml"))


@pytest.fixture
def run(stock, capsys, monkeypatch, tmp_path):
    """In this process, with `rows` in a file that `{}` stands for."""
    monkeypatch.setattr(scoring, "recycle_pages", lambda: None)

    def run(command, *words, rows="", name="rows.jsonl", typed="", model=stock.folder):
        text = rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows)
        (file := tmp_path / name).write_text(text, encoding="utf-8")
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed) if isinstance(typed, str) else typed)
        command.main([str(file if word == "{}" else word) for word in (model, "--use_cpu", *words)])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in words else printed

    return run


def test_a_chat_keeps_its_history_and_its_system_prompt_until_cleared(run, stock):
    first = stock.answer(turns("Hi", system="Serve."))
    second = stock.answer(turns("Hi", first, "Two\nlines", system="Serve."))
    assert second != stock.answer(turns("Two\nlines", system="Serve."))
    typed = "Hi\n\nTwo\\\nlines\n/clear\nHi\n/exit\nNever read\n"
    printed = run(chat, "--system_prompt", "Serve.", *GREEDY, typed=typed)
    assert printed == f"{first}\n\n{second}\n\n{first}\n\n"


def test_an_answer_streams(run):
    screen, printed = io.StringIO(), []
    screen.flush = lambda: printed.append(screen.tell())
    with redirect_stdout(screen):
        run(chat, *GREEDY, typed="Hi\n")
    assert sum(after > before for before, after in pairwise(printed)) > 3


def test_ctrl_c_at_a_terminal_drops_one_answer(run, stock, monkeypatch):
    add, interrupts = Continuation.add, [KeyboardInterrupt]

    def add_or_interrupt(row, token):
        if len(row.ids) == 3 and interrupts:
            raise interrupts.pop()
        add(row, token)

    monkeypatch.setattr(Continuation, "add", add_or_interrupt)
    keys, terminal = os.openpty()
    with os.fdopen(terminal) as stdin, os.fdopen(keys, "wb", buffering=0) as keyboard:
        keyboard.write(b"One\nTwo\n\x04")
        printed = run(chat, *GREEDY, typed=stdin)
    assert not interrupts and printed.endswith(f"\n\n{stock.answer(turns('Two'))}\n\n")


@torch.no_grad()
def test_an_answer_ends_at_the_templates_token_which_the_config_lacks(run, tmp_path):
    stock = Stock(tmp_path / "model")
    head, third = stock.model.lm_head.weight, stock.new_ids(turns("Hi"))[2]
    head[stock.end] = 1.01 * head[third]
    stock.save()
    assert (ids := stock.new_ids(turns("Hi")))[-1] == stock.end
    found = run(generate, "--prompt", "Hi", "--chat", "--json", *GREEDY, model=stock.folder)
    assert found["new_tokens"] == len(ids) < 8
    assert found["generations"] == [{"prompt": "Hi", "text": stock.answer(turns("Hi"))}]


def test_generate_points_to_the_template_unless_told(run, stock, caplog):
    assert run(generate, "--prompt", "Hi", "--chat", *GREEDY) == f"{stock.answer(turns('Hi'))}\n"
    plain = run(generate, "--prompt", "Hi", "--chat", "false", *GREEDY)
    assert plain == f"Hi{stock.answer('Hi')}\n" and "chat template" not in caplog.text
    assert run(generate, "--prompt", "Hi", *GREEDY) == plain and "--chat asks" in caplog.text


def test_python_chats_and_forgets_the_oldest_turns_first(stock, caplog):
    model, flags = hfgpt2.load(stock.folder, use_cpu=True), {"temperature": 0, "max_new_tokens": 8}
    assert model.chat("Hi", system_prompt="S", **flags) == stock.answer(turns("Hi", system="S"))
    recent = ("Tea?", "Yes.", "Milk?")
    assert model.chat(turns(*recent), num_beams=3, **flags) == stock.answer(
        turns(*recent), num_beams=3
    )
    long = turns(tiny.prose(600), "I see.", *recent, system="S")
    assert model.chat(long, **flags) == stock.answer(turns(*recent, system="S"))
    assert "no longer sees the oldest turns" in caplog.text
    with pytest.raises(UserError, match="the last is the assistant's"):
        model.chat(turns("Hi", "Hello"))


def test_a_model_with_no_template_gets_the_default_and_a_note(tmp_path, caplog):
    model = hfgpt2.load(generating.saved(plain := generating.gpt2(), tmp_path), use_cpu=True)
    expected = generating.stock_text(plain, "User: Hi\nAssistant:").lstrip()
    assert model.chat("Hi", temperature=0, max_new_tokens=12) == expected
    assert "has no chat template" in caplog.text and not model.tokenizer.chat_template


@pytest.mark.parametrize(
    ("name", "rows", "flags", "prompts"),
    [
        ("a.jsonl", [{"prompt": "a\nb", "completion": "c"}, {"prompt": "d"}], (), ["a\nb", "d"]),
        ("a.jsonl", [{"text": "a\nb"}, "c"], (), ["a\nb", "c"]),
        ("a.json", '{"prompt": {"0": "a", "1": "b"}}', (), ["a", "b"]),
        ("a.json", '{"prompt": "a", "references": ["b", "c"]}', (), ["a"]),
        ("a.csv", 'id,prompt,completion\n1,"a,\nb",c\n', (), ["a,\nb"]),
        ("a.csv", "mr;ref\na;b\n", ("--prompt_column", "mr"), ["a"]),
        ("a.csv", "One, two\nThree\n", (), ["One, two", "Three"]),
        ("a.txt", [{"prompt": "a"}], ("--input_format", "json"), ["a"]),
        ("a.jsonl", [{"prompt": "a"}], ("--input_format", "text"), ['{"prompt": "a"}']),
        ("a.jsonl", [{"prompt": "a"}], ("--chat",), [turns("a")]),
        ("a.jsonl", [{"question": "a", "answer": "b"}], ("--chat", "false"), ["a"]),
        (
            "a.json",
            '[{"instruction": "a", "input": "b", "output": "c", "text": "a b c"}]',
            (),
            [turns("a\n\nb")],
        ),
        (
            "a.jsonl",
            [{"messages": turns("a", "b", "c", "d")}, {"messages": turns("a", system="S")}],
            (),
            [turns("a", "b", "c"), turns("a", system="S")],
        ),
    ],
)
def test_a_row_gives_its_prompt_and_never_its_answer(run, stock, name, rows, flags, prompts):
    found = run(generate, "--prompt_file", "{}", "--json", *GREEDY, *flags, rows=rows, name=name)
    assert [row["text"] for row in found["generations"]] == list(map(stock.answer, prompts))


@pytest.mark.parametrize("fused_kernels", [True, False])
def test_the_loss_is_on_the_answers_alone(run, stock, fused_kernels, caplog):
    rows = [
        {"messages": turns("Hi", "Hello", "Tea?", "Yes, naïve")},
        {"prompt": "a\nb", "completion": ""},
        {"prompt": "The value", "completion": " of it"},
        {"question": "Why", "answers": ["So", "Thus"]},
    ]
    asked = [
        [(turns("Hi"), "Hello"), (turns("Hi", "Hello", "Tea?"), "Yes, naïve")],
        [],
        [("The value", " of it")],
        [(turns("Why"), "So"), (turns("Why"), "Thus")],
    ]
    flags = "--per_document", "--json", "--fused_kernels", fused_kernels
    found = run(eval_command, "--validation_file", "{}", *flags, rows=rows)
    for row, pairs in zip([*found["per_document"], found], [*asked, sum(asked, [])], strict=True):  # noqa: RUF017
        losses = [loss for pair in pairs for loss in stock.losses(*pair).tolist()]
        assert row["tokens"] == len(losses)
        assert row["bytes"] == sum(len(answer.encode()) for _, answer in pairs)
        assert row["loss"] == (pytest.approx(sum(losses) / len(losses), 1e-5) if pairs else None)
    assert "line 2: the answer in 'completion' is empty" in caplog.text


def test_rows_with_a_text_column_stay_plain_text_unless_told(run, stock, caplog):
    rows = [{"instruction": "a", "output": "b", "text": tiny.prose(90)}]
    words = "--validation_file", "{}", "--per_document", "--json"
    assert run(eval_command, *words, rows=rows)["bytes"] == len(tiny.prose(90).encode())
    assert "--task sft scores the answers" in caplog.text
    assert run(eval_command, *words, "--task", "sft", rows=rows)["bytes"] == 1


def scored_rows(stock, **options):
    answers = [stock.answer(prompt, **options).strip() for prompt in ("The for", "If a")]
    rows = [
        {"prompt": "The for", "completion": "something else"},
        {"prompt": "If a", "references": [f"{answers[1]} and more", "less"]},
        {"prompt": "The for", "completion": answers[0] + tiny.END},
    ]
    references = [["something else", f"{answers[1]} and more"], [answers[0], "less"]]
    return rows, answers, sacrebleu.corpus_bleu(answers, references).score


@pytest.mark.parametrize("beams", [1, 3])
def test_each_prompt_is_answered_once_and_scored_against_all_its_references(run, stock, beams):
    rows, answers, bleu = scored_rows(stock, num_beams=beams)
    words = "--validation_file", "{}", "--metric", "exact_match", "bleu", "--per_document"
    words += "--max_new_tokens", 8, "--num_beams", beams
    found = run(eval_command, *words, "--json", rows=rows)
    assert [row["answer"].strip() for row in found["per_document"]] == [*answers, answers[0]]
    assert (found["answers"], found["references"]) == (2, 4)
    assert found["metrics"]["exact_match"] == 0.5 and found["metrics"]["bleu"] == bleu
    table = run(eval_command, *words, rows=rows)
    assert f"exact match    50.00%\nbleu           {bleu:.2f}\n" in table


@pytest.mark.slow
@pytest.mark.parametrize("slices", [1, 2])
def test_ranks_share_the_answers(stock, slices, tmp_path):
    rows, _, bleu = scored_rows(stock, num_beams=2)
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = "--validation_file", file, "--metric", "bleu", "exact_match", "--mp_size", slices
    words += "--max_new_tokens", 8, "--num_beams", 2, "--json"
    found = json.loads(launch.run("eval", stock.folder, *words, ranks=2).ok().stdout)["metrics"]
    assert (found["bleu"], found["exact_match"]) == (bleu, 0.5)


@pytest.mark.parametrize(
    ("command", "words", "rows", "phrase"),
    [
        (generate, ("--prompt_file", "{}"), [{"mr": "a"}], "line 1: its columns are 'mr'"),
        (generate, ("--prompt_file", "{}"), [{"prompt": "\ud800"}], "line 1: .* half a character"),
        (generate, ("--prompt_file", "{}"), "\n", "holds no prompt"),
        (
            generate,
            ("--prompt_file", "{}", "--chat", "false"),
            [{"messages": turns("a", "b", "c")}],
            "line 1: it has several turns",
        ),
        (eval_command, ("--validation_file", "{}", "--num_beams", 2), "", "without --metric"),
        (eval_command, ("--metric", "bleu", "--last_word"), "", "--metric is for rows of prompts"),
        (
            eval_command,
            ("--validation_file", "{}", "--metric", "bleu"),
            [{"text": "a"}],
            "none is known as a prompt with its answer",
        ),
        (
            eval_command,
            ("--validation_file", "{}"),
            [{"messages": [{"role": "robot", "content": "a"}]}],
            "line 1, message 1: the role 'robot'",
        ),
    ],
)
def test_a_mistake_is_named(run, command, words, rows, phrase):
    with pytest.raises(UserError, match=phrase):
        run(command, *words, rows=rows)
