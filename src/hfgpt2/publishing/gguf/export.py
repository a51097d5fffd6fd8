"""`hfgpt2 export --output_format gguf`: check everything, then write the two files."""

import shlex
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from hfgpt2.errors import RunError, UserError
from hfgpt2.models.heads import Head
from hfgpt2.publishing import card
from hfgpt2.publishing.export import chosen_dtype, finite, read_model
from hfgpt2.publishing.gguf import architecture, modelfile, tensors
from hfgpt2.publishing.gguf.vocabulary import Vocabulary
from hfgpt2.publishing.hub import Hub
from hfgpt2.publishing.merge import read_merged
from hfgpt2.settings.commands.export import ExportSettings
from hfgpt2.storage import atomic
from hfgpt2.storage.record import RunRecord, read_record
from hfgpt2.storage.stored import StoredModel

NAME = "model.gguf"


@dataclass(frozen=True)
class Written:
    file: Path
    chats: bool
    has_modelfile: bool
    record: RunRecord

    def next_steps(self) -> str:
        ollama = f"For Ollama:\n  {_ollama_command(self.file)}\n" if self.has_modelfile else ""
        action = "chat with it" if self.chats else "have it continue a text"
        return f"{ollama}To {action} in llama.cpp:\n  {self._command(self.file)}"

    def push(self, hub: Hub) -> str:
        download = shlex.join(["hf", "download", hub.repo_id, NAME, "--local-dir", "."])
        commands = f"{download}\n{self._command(Path(NAME))}"
        text = card.card_text(self.record, hub.repo_id, Head.CAUSAL, gguf_commands=commands)
        return hub.push_beside(self.file.parent, [NAME, modelfile.NAME], text)

    def _command(self, file: Path) -> str:
        if self.chats:
            return shlex.join(["llama-cli", "-m", str(file)])
        return shlex.join(["llama-completion", "-m", str(file), "-n", "50", "-p", "Once upon a"])


def _ollama_command(file: Path) -> str:
    return shlex.join(["ollama", "create", "my-model", "-f", str(file.with_name(modelfile.NAME))])


def export_gguf(stored: StoredModel, output: Path, settings: ExportSettings) -> Written:
    folder = stored.folder
    if stored.is_adapter:
        model = read_merged(stored, output, settings)
    else:
        model = read_model(stored, settings)
    architecture.check_config(model.config, folder)
    vocabulary = Vocabulary(model, folder)
    for_ollama = modelfile.modelfile_text(model.config, vocabulary, NAME)
    slots = architecture.slots_of(model.skeleton())
    tables = architecture.computed_tables(model.config)
    contents = tensors.TensorFile([*tables, *slots.values()], _precision(stored, settings))
    writer = architecture.describe(model.config)
    vocabulary.add_to(writer)
    record = read_record(folder)

    weights = ((slots[name], value) for name, value in finite(model.matched_weights(), folder))
    try:
        output.mkdir(parents=True, exist_ok=True)
        with atomic.whole_file(output / NAME) as partial:
            contents.write(partial, writer, chain(tables.items(), weights))
            if modelfile.is_exported(output / modelfile.NAME):  # It describes the earlier model.
                (output / modelfile.NAME).unlink()
        if for_ollama:
            atomic.write_text(output / modelfile.NAME, for_ollama)
    except OSError as error:
        raise RunError(f"--output_dir {output}: cannot write ({error.strerror}).") from error
    return Written(output / NAME, bool(vocabulary.template), bool(for_ollama), record)


def _precision(stored: StoredModel, settings: ExportSettings) -> tensors.Precision:
    if settings.quantize == "int8":
        return tensors.INT8
    if (dtype := chosen_dtype(stored, settings)) not in tensors.FLOATS:
        raise UserError(f"{stored.folder}: llama.cpp has no {dtype}. Add --dtype float32.")
    return tensors.FLOATS[dtype]
