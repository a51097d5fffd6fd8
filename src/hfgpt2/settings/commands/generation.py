"""What `hfgpt2 generate` reads and writes, how it picks tokens, and what runs the model."""

import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.fields import flag
from hfgpt2.settings.paths import require_utf8

DEFAULT_TEMPERATURE = 0.8
_MOST_LENGTH_PENALTY = 10
_FASTA_SUFFIXES = (".fasta", ".fa", ".faa", ".fas", ".fna")


def _require_at_least(section: object, least: int, *names: str) -> None:
    for name in names:
        if (value := getattr(section, name)) is not None and value < least:
            raise UserError(f"--{name}: {value} is too small. Give at least {least}.")


@dataclass(frozen=True)
class PromptSettings:
    """Prompts and output"""

    prompt: str | None = flag(
        None,
        "the text to continue. A backslash is kept as it is, so write $'A:\\n' in bash for a line "
        "break; by default each line of standard input",
        verbatim=True,
    )
    prompt_file: str | None = flag(
        None, "a text file with one prompt on each line, or a CSV, JSON or Parquet file of rows"
    )
    encoding: str = flag("utf-8", "the encoding of --prompt_file, or of standard input")
    num_return_sequences: int = flag(1, "how many texts to write for each prompt")
    output_file: str | None = flag(None, "write the texts to this file instead of standard output")
    output_format: Literal["text", "jsonl", "fasta"] | None = flag(
        None,
        "how the texts are written; by default text on standard output, fasta in a .fasta file, "
        "and jsonl in any other file",
    )
    input_format: Literal["auto", "text", "csv", "json"] = flag(
        "auto",
        "read the prompts in this format, whatever their file ending; useful for standard input",
    )
    prompt_column: str | None = flag(
        None, "the column with the prompts; by default a usual name, such as prompt or instruction"
    )

    def __post_init__(self) -> None:
        for name in ("input_format", "prompt_column") if self.prompt is not None else ():
            if getattr(self, name) != getattr(PromptSettings, name):
                raise UserError(f"--{name}: it is for --prompt_file, not --prompt. Leave it out.")
        if self.prompt is not None and self.prompt_file is not None:
            raise UserError("--prompt and --prompt_file: both are given. Leave one out.")
        for name in ("prompt_file", "output_file"):
            if getattr(self, name) == "":
                raise UserError(f"--{name}: the value is empty. Give one, or leave the flag out.")
        _require_at_least(self, 1, "num_return_sequences")
        DataSettings(encoding=self.encoding)  # refuses an unknown one

    @property
    def form(self) -> str:
        if self.output_format or self.output_file is None:
            return self.output_format or "text"
        return "fasta" if Path(self.output_file).suffix.lower() in _FASTA_SUFFIXES else "jsonl"


@dataclass(frozen=True)
class ChatSettings:
    """Chat"""

    chat: bool | None = flag(
        None,
        "put each prompt into the model's chat template; by default only rows of instructions or "
        "conversations",
    )
    system_prompt: str | None = flag(
        None, "a system message that comes before each conversation", verbatim=True
    )
    chat_template: str | None = flag(
        None,
        "how a conversation becomes text: plain, chatml, alpaca or a Jinja file; by default the "
        "model's own template",
    )

    def __post_init__(self) -> None:
        for name in ("system_prompt", "chat_template"):
            if (value := getattr(self, name)) is not None and self.chat is False:
                raise UserError(f"--{name} contradicts --chat false. Leave one out.")
            require_utf8(f"--{name}", value or "")

    @property
    def is_asked(self) -> bool:
        return bool(self.chat or self.system_prompt or self.chat_template)


@dataclass(frozen=True)
class SamplingSettings:
    """Sampling"""

    max_new_tokens: int = flag(128, "stop after this many tokens")
    min_new_tokens: int = flag(0, "do not end a text before it has this many new tokens")
    temperature: float | None = flag(
        None,
        "higher is more random, and 0 always takes the likeliest token; by default "
        f"{DEFAULT_TEMPERATURE}, or 0 for an encoder-decoder model",
    )
    do_sample: bool | None = flag(
        None, "false always takes the likeliest token, as --temperature 0 does"
    )
    top_k: int = flag(50, "draw from this many of the likeliest tokens; 0 for all")
    top_p: float = flag(1.0, "draw from the likeliest tokens that add up to this probability")
    min_p: float = flag(
        0.0, "leave out tokens whose probability is below this share of the likeliest one's"
    )
    repetition_penalty: float = flag(
        1.0, "above 1, tokens that have already appeared become less likely"
    )
    no_repeat_ngram_size: int = flag(0, "never repeat a sequence of this many tokens; 0 allows any")
    stop_strings: tuple[str, ...] = flag(
        (), "end the text before any of these strings, in which \\n stands for a line break"
    )
    seed: int | None = flag(None, "the seed for sampling; by default a new one, which is printed")
    num_beams: int = flag(1, "above 1, use beam search with this many beams instead of sampling")
    length_penalty: float = flag(
        1.0,
        "in beam search, a text's log-probability is divided by its length to this power, so "
        "higher favours longer texts",
    )
    early_stopping: bool = flag(False, "end beam search as soon as --num_beams texts are finished")

    def __post_init__(self) -> None:
        _require_at_least(self, 1, "max_new_tokens", "num_beams")
        _require_at_least(self, 0, "min_new_tokens", "temperature", "top_k", "seed")
        _require_at_least(self, 0, "no_repeat_ngram_size")
        if not 0 < self.top_p <= 1:
            raise UserError(f"--top_p: {self.top_p} is out of range. Give above 0 and up to 1.")
        if not 0 <= self.min_p <= 1:
            raise UserError(f"--min_p: {self.min_p} is out of range. Give 0 to 1.")
        if self.repetition_penalty <= 0:
            raise UserError("--repetition_penalty: it must be above 0. Give 1 for no penalty.")
        if self.min_new_tokens > self.max_new_tokens:
            raise UserError(
                f"--min_new_tokens: {self.min_new_tokens} is more than the most, "
                f"{self.max_new_tokens}. Raise --max_new_tokens."
            )
        if not all(self.stop_strings):
            raise UserError("--stop_strings: one is empty. Quote each, as in '\\n' 'THE END'.")
        if self.temperature is not None and self.do_sample is (self.temperature == 0):
            raise UserError(
                f"--temperature {self.temperature} contradicts --do_sample "
                f"{str(self.do_sample).lower()}. Leave one out."
            )
        if self.num_beams > 1 and self.asked_temperature:
            raise UserError(
                "--num_beams: beam search draws nothing at random. Leave out --temperature, "
                "--do_sample, --top_k, --top_p and --min_p."
            )
        if abs(self.length_penalty) > _MOST_LENGTH_PENALTY:
            raise UserError(
                f"--length_penalty: {self.length_penalty:g} is out of range. Give "
                f"-{_MOST_LENGTH_PENALTY} to {_MOST_LENGTH_PENALTY}; 0 to 2 is usual."
            )
        for name in ("length_penalty", "early_stopping"):
            if self.num_beams == 1 and getattr(self, name) != getattr(SamplingSettings, name):
                raise UserError(f"--{name}: it is for beam search. Add --num_beams, such as 4.")

    @property
    def asked_temperature(self) -> float:
        """Greedy, unless a flag asks for sampling."""
        if self.temperature is not None:
            return self.temperature
        is_asked = self.top_p < 1 or self.min_p > 0 or self.top_k != SamplingSettings.top_k
        samples = is_asked if self.do_sample is None else self.do_sample
        return DEFAULT_TEMPERATURE if samples else 0

    def temperature_for(self, *, is_encoder_decoder: bool) -> float:
        is_open = self.temperature is None and self.do_sample is None and self.num_beams == 1
        return DEFAULT_TEMPERATURE if is_open and not is_encoder_decoder else self.asked_temperature

    def with_seed(self) -> "SamplingSettings":
        return replace(self, seed=secrets.randbelow(2**31)) if self.seed is None else self


@dataclass(frozen=True)
class DecodingSettings:
    """Speed"""

    per_device_eval_batch_size: int = flag(8, "how many texts to write at once")
    quantize: Literal["none", "int8"] = flag(
        "none",
        "int8 decodes faster, with rounded weights and slightly different results; for GPT-2 and "
        "GPT-Neo on a CPU",
    )
    prompt_lookup_num_tokens: int = flag(
        0,
        "guess this many tokens ahead by copying from the text so far, which speeds up repetitive "
        "text and leaves the output the same",
    )
    fused_kernels: bool = flag(
        True, "use the fast decoder for GPT-2 and GPT-Neo; false uses Transformers' generate"
    )
    torch_compile: bool | None = flag(
        None, "compile the GPU decoder with torch.compile; by default only if that saves time"
    )

    def __post_init__(self) -> None:
        _require_at_least(self, 1, "per_device_eval_batch_size")
        _require_at_least(self, 0, "prompt_lookup_num_tokens")


def check_beams(sampling: SamplingSettings, decoding: DecodingSettings, copies: int = 1) -> None:
    if 1 < sampling.num_beams < copies:
        raise UserError(
            f"--num_return_sequences: {sampling.num_beams} beams cannot give {copies} texts. "
            "Raise --num_beams."
        )
    if sampling.num_beams > 1 and decoding.prompt_lookup_num_tokens:
        raise UserError("--prompt_lookup_num_tokens: beam search cannot guess ahead. Leave it out.")
