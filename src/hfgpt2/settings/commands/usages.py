"""The usage of each command. Nothing here loads PyTorch, so that `--help` answers at once."""

from collections.abc import Callable

from hfgpt2.settings.commands.doctor import DoctorSettings
from hfgpt2.settings.commands.evaluation import AnswerSettings, EvaluationSettings
from hfgpt2.settings.commands.export import ExportSettings
from hfgpt2.settings.commands.generation import (
    ChatSettings,
    DecodingSettings,
    PromptSettings,
    SamplingSettings,
)
from hfgpt2.settings.commands.plan import PlanSettings
from hfgpt2.settings.commands.predict import PredictSettings
from hfgpt2.settings.commands.prepare import OutputSettings
from hfgpt2.settings.commands.serving import ServingSettings, serving_usage
from hfgpt2.settings.commands.shrink import ShrinkSettings
from hfgpt2.settings.commands.tune import TuneSettings
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.hub import HubTarget
from hfgpt2.settings.kernels import KernelSettings
from hfgpt2.settings.model import ModelSettings
from hfgpt2.settings.sources.command_line import MODEL_FLAG, Usage, all_flags, model_first
from hfgpt2.settings.sources.flags import Flag
from hfgpt2.settings.task import TaskSettings
from hfgpt2.settings.train_flags import train_usage


def _names(text: str) -> list[str]:
    return text.split()


def prepare() -> Usage:
    return Usage(
        "hfgpt2 prepare",
        "Tokenize once, into train.bin and val.bin. Training takes their folder as "
        "--dataset_name, and nanoGPT can read those that are made from plain text.",
        all_flags(OutputSettings, DataSettings, ModelSettings, TaskSettings),
        _names(
            "train_file validation_file dataset_name output_dir model_name_or_path "
            "tokenizer_name train_tokenizer text_column line_by_line json"
        ),
        model_first,
    ).reworded(
        model_name_or_path="the model whose tokenizer to use; by default gpt2",
        data_weights="refused here: prepare each source by itself, and give the weights to train",
    )


def plan() -> Usage:
    return train_usage(
        "hfgpt2 plan",
        "Estimate the memory and time of a run, and recommend the fastest settings that fit. It "
        "takes the flags of `hfgpt2 train`, and reads only the model's config.",
        PlanSettings,
        _names(
            "model_name_or_path config_name recipe deepspeed precision per_device_train_batch_size "
            "gradient_accumulation_steps block_size pipeline_stages json"
        ),
    )


def tune() -> Usage:
    return train_usage(
        "hfgpt2 tune",
        "Find the learning rate of a run by short trials, and print the command to run. It takes "
        "the flags of `hfgpt2 train`. After a crash, run the same command again.",
        TuneSettings,
        _names("model_name_or_path model_type train_file recipe json learning_rate max_steps"),
    ).reworded(
        learning_rate="the middle one of the rates to try; by default one that suits fine-tuning, "
        "LoRA or training from scratch",
        max_steps="the length of the real run, unless --num_train_epochs or --time_budget gives it",
    )


def compare() -> Usage:
    return train_usage(
        "hfgpt2 compare",
        "Train three times, with baseline, stock and optimized settings, and compare their speed, "
        "memory and loss. It takes the flags of `hfgpt2 train`.",
        most_used=_names(
            "model_name_or_path train_file validation_file dataset_name deepspeed recipe precision "
            "per_device_train_batch_size block_size num_train_epochs max_steps json output_dir"
        ),
    ).reworded(output_dir="the folder for the three runs, the table and the charts")


def evaluate() -> Usage:
    return serving_usage(
        "hfgpt2 eval",
        "Score a causal language model: loss, perplexity, bits per byte and accuracy. On rows of "
        "prompts and answers, --metric also scores the answers that it writes.",
        *(EvaluationSettings, ServingSettings, ModelSettings, DataSettings, KernelSettings),
        *(AnswerSettings, ChatSettings, SamplingSettings),
        most_used=_names(
            "model_name_or_path validation_file dataset_name stride per_document output_file "
            "last_word metric num_beams max_new_tokens precision json max_eval_samples"
        ),
    ).reworded(
        validation_file="the data to score: text, CSV, JSON, Parquet, FASTA or token files, quoted "
        "globs, folders, or - for standard input",
        train_file="without --validation_file, score the part of this data that training holds out",
        dataset_name="a Hub data set or a data set's folder, whose validation split is scored",
        max_eval_samples="score only the first so many blocks or rows",
        temperature="above 0, sample the answers instead of decoding greedily; by default 0",
    )


def generate() -> Usage:
    return serving_usage(
        "hfgpt2 generate",
        "Continue prompts, or turn input lines into output lines with a model such as T5.",
        *(ModelSettings, PromptSettings, ChatSettings, SamplingSettings),
        *(DecodingSettings, ServingSettings),
        most_used=_names(
            "model_name_or_path prompt prompt_file output_file num_return_sequences max_new_tokens "
            "temperature top_k top_p repetition_penalty chat num_beams stop_strings seed quantize "
            "json"
        ),
    )


def chat() -> Usage:
    return serving_usage(
        "hfgpt2 chat",
        "Talk with a model. Its answers stream, and it sees the conversation so far.",
        *(ModelSettings, ChatSettings, SamplingSettings, DecodingSettings, ServingSettings),
        most_used=_names(
            "model_name_or_path system_prompt temperature top_p repetition_penalty seed quantize"
        ),
        without=("chat", "json", "per_device_eval_batch_size"),
    ).reworded(
        max_new_tokens="the most tokens in an answer; by default 512, or half of the model's "
        "context if that is less"
    )


def predict() -> Usage:
    return serving_usage(
        "hfgpt2 predict",
        "Classify each row of --test_file with a trained classifier, and write the labels to "
        "--output_file.",
        *(PredictSettings, ModelSettings, ServingSettings),
    ).reworded(model_name_or_path="the trained classifier, as a Hub name or a folder")


def export() -> Usage:
    model = Flag(MODEL_FLAG, help="the same as CHECKPOINT", heading=ExportSettings.__doc__)
    return Usage(
        "hfgpt2 export",
        "Turn a checkpoint into a plain model folder, or push it to the Hub.",
        all_flags(ExportSettings) | {MODEL_FLAG: model} | all_flags(HubTarget),
    )


def shrink() -> Usage:
    return Usage(
        "hfgpt2 shrink",
        "Make a smaller model, with the same tokenizer, from some of a model's layers.",
        all_flags(ShrinkSettings),
    )


def doctor() -> Usage:
    return Usage(
        "hfgpt2 doctor",
        "Check the installation, train for one step, and give the fix for each finding.",
        all_flags(DoctorSettings),
    )


USAGES: dict[str, Callable[[], Usage]] = {
    "train": train_usage,
    "prepare": prepare,
    "plan": plan,
    "tune": tune,
    "compare": compare,
    "eval": evaluate,
    "generate": generate,
    "chat": chat,
    "predict": predict,
    "export": export,
    "shrink": shrink,
    "doctor": doctor,
}
