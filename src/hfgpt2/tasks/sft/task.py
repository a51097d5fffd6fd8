"""Instruction and chat tuning: a causal model whose targets are the answers."""

import logging
from collections.abc import Collection, Mapping

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import ModelOutput

from hfgpt2.data.chat_templates import use_template
from hfgpt2.data.corpus import Corpus
from hfgpt2.data.dialogue_rows import DialogueReader
from hfgpt2.data.order.blocks import MicroBatch
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.store.prepared import Preparation, Sidecars
from hfgpt2.errors import UserError
from hfgpt2.kernels.loss import IGNORED, next_tokens
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.resolve import Settings
from hfgpt2.settings.task import TaskSettings, refusal
from hfgpt2.settings.trainer import TrainerSettings
from hfgpt2.tasks.base import Card, Model, Recognition
from hfgpt2.tasks.causal import CausalLM
from hfgpt2.tasks.losses import model_output, unwrapped
from hfgpt2.tasks.sft.batches import count_tokens
from hfgpt2.tasks.sft.corpus import answer_corpus
from hfgpt2.tasks.sft.prepared import prepare_rows
from hfgpt2.tasks.sft.rows import prepared_rows

logger = logging.getLogger(__name__)

_CHAT_CALL = (
    'generate([{"role": "user", "content": "Hello!"}], max_new_tokens=200)[0]["generated_text"][-1]'
)


class SupervisedTuning(CausalLM):
    card = Card(
        *("Instruction-tuned language model", "text-generation", "generate"),
        'generate("A prompt like those it learned", max_new_tokens=200)[0]["generated_text"]',
        "Next-token accuracy on the targets",
        ("train_on_prompt",),
    )
    own_flags = (
        *CausalLM.own_flags,
        *("prompt_column", "completion_column", "chat_template", "train_on_prompt"),
    )
    identity_flags = ("train_on_prompt",)
    learns_rows = True

    @classmethod
    def defaults(cls, values: Mapping[str, object]) -> dict[str, object]:
        # Both speed-ups would pad every batch to the largest.
        return {"sample_tokens": 0, "torch_compile": False, "cuda_graphs": False}

    @classmethod
    def check(
        cls,
        task: TaskSettings,
        data: DataSettings,
        trainer: TrainerSettings,
        origins: Mapping[str, str],
    ) -> None:
        if data.is_sample:
            raise UserError(
                "--task sft needs prompts with their answers. Give --train_file a JSONL, CSV or "
                "Parquet file with the columns prompt and completion, or messages."
            )
        refuse_flags_for_text(task, data, origins)

    @classmethod
    def recognizes(cls, source: DataFile, data: DataSettings) -> Recognition | None:
        if prepared_rows(source):
            return Recognition(True, "it holds prompts and answers from `hfgpt2 prepare`")
        reader = DialogueReader(data.encoding)
        if not (row := reader.first_row(source)) or not reader.holds_dialogue(row):
            return None
        return Recognition.unless_text(
            row.cells,
            "its rows hold prompts and answers",
            "Add --task sft to learn only the answers in its other columns",
        )

    @classmethod
    def fit_tokenizer(cls, task: TaskSettings, tokenizer: PreTrainedTokenizerBase) -> None:
        if task.chat_template:
            use_template(tokenizer, task.chat_template)

    @classmethod
    def load_data(
        cls, settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
    ) -> Corpus:
        return answer_corpus(settings, tokenizer, config)

    @classmethod
    def prepare(cls, task: TaskSettings, job: Preparation) -> Sidecars:
        refuse_flags_for_text(task, job.data)
        return prepare_rows(task, job)

    @classmethod
    def card_for(cls, data: Mapping[str, object]) -> Card:
        chats = cls.card._replace(title="Chat model", call=_CHAT_CALL)
        return chats if data.get("chat") else cls.card

    def tokens(self, batch: MicroBatch) -> int:
        return count_tokens(batch)

    def _logits(self, model: Model, batch: MicroBatch) -> tuple[ModelOutput, torch.Tensor]:
        """Where the loss is not fused, the head is still given only what precedes a target."""
        if not isinstance(model, torch.nn.Module):  # a CUDA graph's shapes cannot vary
            return super()._logits(model, batch)
        targets = next_tokens(batch["labels"])
        chosen = targets != IGNORED
        chosen[0, 0] = True  # a filler must run the head too, in step with the other ranks
        head = unwrapped(model).get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, given: (given[0][chosen][None],)):
            return model_output(model, batch), targets[chosen][None]


def refuse_flags_for_text(
    task: TaskSettings, data: DataSettings, given: Collection[str] = ()
) -> None:
    if "packing" in given and data.packing != "isolated":
        raise refusal(task, "packing concatenate", "never lets a row see another")
    if not data.start_token:
        raise refusal(task, "start_token false", "begins each row as generation will")
    for flag in ("text_column", "line_by_line", "train_tokenizer"):
        if getattr(data, flag):
            raise refusal(task, flag, "reads prompts and answers, not plain text")
