"""Tokenizers and templates of the kinds that chat models have."""

from functools import cache

from tokenizers import SentencePieceBPETokenizer, Tokenizer, pre_tokenizers, processors
from tokenizers.implementations import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from tests.support import tiny

CHATML = (
    "{% for m in messages %}{% if loop.first and m.role != 'system' %}"
    "{{ '<|im_start|>system\nBe brief.<|im_end|>\n' }}{% endif %}"
    "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
# As Qwen3's: only the last answer opens with an empty thought.
THINKING = CHATML.replace(
    "+ m.content", "+ ('(hm) ' if loop.last and m.role == 'assistant' else '') + m.content"
)
NO_END = (
    "{% for m in messages %}{{ m.role + ': ' + m.content + '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant: ' }}{% endif %}"
)
# Runs of white space become tokens, which then reach across the start of an answer.
_TEXT = tiny.prose(20_000) + "the\n\n\n a  b\n\n" * 300


@cache
def _learned(kind):
    if kind == "bytes":
        learner = ByteLevelBPETokenizer()
        learner.train_from_iterator([_TEXT], 400, show_progress=False, special_tokens=[tiny.END])
    else:
        learner = SentencePieceBPETokenizer()
        learner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        special = ["<unk>", "<s>", "</s>"]
        learner.train_from_iterator([tiny.prose(20_000)], 300, 2, special, show_progress=False)
        learner.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return learner.to_str()


def gpt2_style(template=None):
    backend = Tokenizer.from_str(_learned("bytes"))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=tiny.END, eos_token=tiny.END, chat_template=template
    )


def chatml(template=CHATML):
    tokenizer = gpt2_style(template)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return tokenizer


def sentencepiece_style():
    backend = Tokenizer.from_str(_learned("pieces"))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )


def as_dicts(messages):
    return [{"role": message.role, "content": message.content} for message in messages]
