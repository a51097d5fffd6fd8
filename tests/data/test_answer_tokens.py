from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, GenerationConfig

from hfgpt2.data.answer_tokens import AnswerEncoder
from hfgpt2.data.chat_templates import use_template
from hfgpt2.data.conversations import Dialogue, Message
from hfgpt2.errors import UserError
from tests.support import chats, tiny

# The tokenizer, --chat_template, the end token, and how an answer is written.
KINDS = {
    "default": (chats.gpt2_style, None, tiny.END, lambda text: " " + text.strip()),
    "alpaca": (chats.gpt2_style, "alpaca", tiny.END, str.strip),
    "added chatml": (chats.gpt2_style, "chatml", "<|im_end|>", str),
    "own chatml": (chats.chatml, None, "<|im_end|>", str),
    "thinking": (lambda: chats.chatml(chats.THINKING), None, "<|im_end|>", "(hm) ".__add__),
    "no end": (lambda: chats.gpt2_style(chats.NO_END), None, tiny.END, str),
    "sentencepiece": (chats.sentencepiece_style, None, "</s>", lambda text: " " + text.strip()),
}
_WORDS = ["the", "t", "he", "a", " ", "  ", "\n", "\n\n", ":", "."]
texts = st.lists(st.sampled_from(_WORDS), min_size=1, max_size=6).map("".join).filter(str.strip)


@st.composite
def conversations(draw):
    messages = [Message("system", draw(texts))] * draw(st.booleans())
    for _ in range(draw(st.integers(0, 3))):
        answer = Message("assistant", draw(texts), draw(st.sampled_from([True, True, False])))
        messages += [Message("user", draw(texts)), answer]
    return Dialogue((*messages, Message("user", draw(texts))), (draw(texts),))


@cache
def made(kind):
    tokenizer = KINDS[kind][0]()
    return tokenizer, AnswerEncoder(tokenizer, use_template(tokenizer, KINDS[kind][1]))


def answers_in(sequences):
    """The ids before each run of targets, and the run."""
    for tokens in sequences:
        edges = np.flatnonzero(np.diff(tokens.is_target, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            yield tokens.ids[:start].tolist(), tokens.ids[start:stop].tolist()


def fed(tokenizer, messages):
    chat = chats.as_dicts(messages)
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def exchanges(count, text="the"):
    pairs = [(f"{text} {n}?", f"{text} {n}.") for n in range(count)]
    turns = [(Message("user", q), Message("assistant", a, True)) for q, a in pairs]
    return tuple(message for pair in turns for message in pair)


@pytest.mark.parametrize("kind", KINDS)
@given(dialogue=conversations())
def test_each_answer_is_learned_after_the_ids_that_transformers_feeds(kind, dialogue):
    (tokenizer, encoder), (end, written) = made(kind), KINDS[kind][2:]
    messages = [*dialogue.prompt, Message("assistant", dialogue.answers[0], True)]
    learned = [n for n, message in enumerate(messages) if message.learned]
    found = list(answers_in(encoder.encode([dialogue], 1000)))
    for n, (prompt, answer) in zip(learned, found, strict=True):
        assert prompt == fed(tokenizer, messages[:n])
        text = tokenizer.decode(prompt + answer)[len(tokenizer.decode(prompt)) :]
        assert text == written(messages[n].content) + end
        assert answer[-1] == tokenizer.convert_tokens_to_ids(end)
    assert encoder.prompt_ids(dialogue) == (found[-1][0], 0)


@pytest.mark.parametrize("kind", ["default", "sentencepiece"])
@given(prompt=texts, answer=texts)
def test_plain_strings_are_joined_as_they_are(kind, prompt, answer):
    tokenizer, encoder = made(kind)
    ((before, learned),) = answers_in(encoder.encode([Dialogue(prompt, (answer,))], 1000))
    assert before == tokenizer(prompt)["input_ids"] == encoder.prompt_ids(Dialogue(prompt))[0]
    text = tokenizer.decode(before + learned)[len(tokenizer.decode(before)) :]
    assert text == answer + tokenizer.eos_token


@pytest.mark.parametrize("kind", ["default", "own chatml", "thinking"])
@given(dialogue=conversations())
def test_train_on_prompt_adds_the_rest_once(kind, dialogue):
    encoder = made(kind)[1]
    answers = encoder.encode([dialogue], 1000)
    everything = encoder.encode([dialogue], 1000, train_on_prompt=True)
    assert everything[0].is_target.tolist() == [False] + [True] * (len(everything[0].ids) - 1)
    for few, all_ in zip(answers, everything, strict=True):
        assert few.ids.tolist() == all_.ids.tolist() and all_.is_target[few.is_target].all()
    for later in everything[1:]:
        assert not later.is_target[: everything[0].answer_start - 1].any()


@pytest.mark.parametrize("kind", ["default", "own chatml", "sentencepiece"])
@given(
    dialogue=conversations() | st.builds(Dialogue, texts, st.tuples(texts)), most=st.integers(2, 90)
)
def test_a_long_row_loses_its_answer_last_and_then_has_no_end(kind, dialogue, most):
    encoder = made(kind)[1]
    whole, cut = encoder.encode([dialogue], 1000)[-1], encoder.encode([dialogue], most)
    assert all(len(each.ids) <= most and not each.is_target[0] for each in cut)
    answer, kept = (each.ids[each.answer_start :].tolist() for each in (whole, cut[-1]))
    assert cut[-1].is_target[cut[-1].answer_start :].all()
    assert (cut[-1].lost is None) == (len(whole.ids) <= most)
    if len(answer) < most:
        assert kept == answer and cut[-1].lost != "answer"
    else:
        assert kept == answer[: len(kept)] and answer[-1] not in kept and cut[-1].lost == "answer"
    assert cut[-1].ids[cut[-1].answer_start - 1] == whole.ids[whole.answer_start - 1]


@pytest.mark.parametrize("count", [5, 200])
def test_old_turns_go_whole_and_the_system_prompt_stays(count):
    tokenizer, encoder = made("own chatml")
    system, (*turns, last) = Message("system", "a"), exchanges(count)
    dialogue, recent = Dialogue((system, *turns), (last.content,)), (system, *turns[-3:])
    (wanted,) = encoder.encode([Dialogue(recent, (last.content,))], 1000)
    (found,) = encoder.encode([dialogue], len(wanted.ids) + 3)
    assert (found.ids.tolist(), found.lost) == (wanted.ids.tolist(), "turns")
    prompt = fed(tokenizer, recent)
    assert encoder.prompt_ids(dialogue, len(prompt)) == (prompt, len(turns) - 3)


def test_a_long_conversation_is_one_sequence_from_two_renderings(monkeypatch):
    tokenizer, encoder = made("own chatml")
    *turns, last = exchanges(30)
    dialogue, calls = Dialogue(tuple(turns), (last.content,)), []
    encoder.encode([dialogue], 10_000)
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda *a, **k: calls.append(1) or render(*a, **k)
    )
    assert (len(encoder.encode([dialogue], 10_000)), len(calls)) == (1, 2)


def test_each_reference_is_an_example_and_an_end_token_is_not_doubled():
    encoder = made("default")[1]
    rows = [Dialogue("a", (" b", f" c{tiny.END}")), Dialogue("d", ("e",)).as_chat()]
    assert [(each.row, encoder.marked(each)) for each in encoder.encode(rows, 64)] == [
        (0, f"a[[ b{tiny.END}]]"),
        (0, f"a[[ c{tiny.END}]]"),
        (1, f"User: d\nAssistant:[[ e{tiny.END}]]"),
    ]


@pytest.mark.parametrize("kind", ["default", "alpaca", "added chatml", "sentencepiece"])
def test_a_shipped_template_is_saved_and_its_marks_agree(kind, tmp_path):
    tokenizer, encoder = made(kind)
    tokenizer.save_pretrained(tmp_path)
    *turns, last = messages = exchanges(2)
    stock = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        chats.as_dicts(messages), return_assistant_tokens_mask=True
    )
    (ours,) = encoder.encode([Dialogue(tuple(turns), (last.content,))], 1000)
    assert ours.ids.tolist() == stock["input_ids"][: len(ours.ids)]
    assert (
        np.flatnonzero(ours.is_target).tolist() == np.flatnonzero(stock["assistant_masks"]).tolist()
    )
    assert (ours.ids[0] == tokenizer.bos_token_id) == (kind == "sentencepiece")


def test_the_generation_config_stops_at_the_end_of_a_turn():
    tokenizer, encoder = made("own chatml")
    config = GenerationConfig(eos_token_id=50256)
    encoder.template.add_stop_tokens(config)
    assert tokenizer.convert_ids_to_tokens(config.eos_token_id) == ["<|im_end|>", tiny.END]


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("{% for m in messages %}", "fails on it"),
        ("Hello", "leaves the answers out"),
        ("", "it is empty"),
        (chats.NO_END.replace("'assistant: '", "'bot: '"), "row 7.*would not learn"),
        ("{{ raise_exception('No.') if messages[0].content == 'a' }}" + chats.NO_END, "row 7.*No"),
    ],
)
def test_a_bad_template_is_named(source, complaint, tmp_path):
    (path := tmp_path / "bad.jinja").write_text(source)
    tokenizer = chats.gpt2_style()
    with pytest.raises(UserError, match=complaint):
        encoder = AnswerEncoder(tokenizer, use_template(tokenizer, str(path)))
        encoder.encode([Dialogue("a", ("b",), "row 7").as_chat()], 64)


def test_a_trained_model_gains_no_tokens_and_a_wrong_name_lists_the_right_ones():
    with pytest.raises(UserError, match="which this model lacks"):
        use_template(chats.gpt2_style(), "chatml", may_add_tokens=False)
    with pytest.raises(UserError, match="alpaca, chatml, plain"):
        use_template(chats.gpt2_style(), "chatm")
