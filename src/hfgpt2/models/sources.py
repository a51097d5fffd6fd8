"""Read from a folder or the Hub quietly, and turn each failure into one clear message."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub_errors
from huggingface_hub import hf_hub_download
from transformers import AutoConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import logging as library_logging

from hfgpt2.compat import error_messages
from hfgpt2.errors import RunError, UserError, causes
from hfgpt2.models.config_files import class_for, lacks_type
from hfgpt2.models.heads import Head, set_head
from hfgpt2.settings.model import ModelSettings, config_source, full_name
from hfgpt2.settings.paths import refuse_stand_in
from hfgpt2.storage import network
from hfgpt2.storage.stored import ADAPTED_MODEL_CONFIG, ADAPTER_CONFIG

_FILES_OF_PARTS = {
    "config": ("config.json",),
    "tokenizer": ("*tokenizer*", "vocab.*", "merges.txt", "*.model", "*_tokens*.json"),
    "weights": ("model*.safetensors*", "pytorch_model*"),
}


@contextmanager
def quiet() -> Iterator[None]:
    """Hide Transformers' notes and bars. The bars of downloads stay."""
    level = library_logging.get_verbosity()
    library_logging.set_verbosity_error()
    hook = library_logging.set_tqdm_hook(
        lambda make, args, options: make(*args, **options | {"disable": True})
    )
    try:
        yield
    finally:
        library_logging.set_tqdm_hook(hook)
        library_logging.set_verbosity(level)


@dataclass(frozen=True)
class Source:
    """The folder or Hub repo that `flag` names."""

    flag: str
    name: str
    settings: ModelSettings

    def __str__(self) -> str:
        return f"{self.flag} {self.name}"

    @classmethod
    def named_by(cls, settings: ModelSettings, *flags: str) -> "Source | None":
        """The source of the first of these flags that has a value."""
        for flag in flags:
            name = settings.base_model if flag == "model_name_or_path" else getattr(settings, flag)
            if name:
                find = config_source if flag == "config_name" else full_name
                return cls(f"--{flag}", find(name), settings)
        return None

    def load(self, auto_class: Any, what: str, **options: Any) -> Any:
        """`auto_class.from_pretrained` on this source. `what` names the part in messages."""
        if auto_class is AutoConfig and Path(self.name, ADAPTER_CONFIG).exists():
            return self._adapted_config(options)
        try:
            return self._load(self.name, auto_class, what, options)
        except UserError as error:
            # So a repo without a config fails. Asking first would cost every model a request.
            is_bare = auto_class is AutoConfig and isinstance(error.__cause__, ValueError)
            if is_bare and not Path(self.name).exists() and self.adapter_options:
                return self._adapted_config(options)
            if is_bare and (file := self._config_file()) and lacks_type(file):
                stock = class_for(file, self.settings.model_type, str(self))
                return self._load(str(file), stock, what, options)
            self.refuse_stand_ins(what)
            raise

    def _config_file(self) -> Path | None:
        return Path(self.name) if Path(self.name).is_file() else self.file("config.json")

    def refuse_stand_ins(self, what: str) -> None:
        """For a part that failed to load. A clone may well leave out the files that are unused."""
        refuse_stand_in(Path(self.name))
        for file in sorted(Path(self.name).glob("*")):
            if any(map(file.match, _FILES_OF_PARTS.get(what, ()))):
                refuse_stand_in(file)

    def file(self, name: str) -> Path | None:
        """One of its files, downloaded if need be; None if there is none to be had."""
        if Path(self.name).exists():
            return path if (path := Path(self.name, name)).is_file() else None
        with self.reading(name), network.unless_absent():
            return Path(hf_hub_download(self.name, name, **self._hub_options))
        return None

    def own_class(self, reference: str) -> Any:
        """A class of the code that comes with it, from the same revision as its weights."""
        with self.reading("code"):
            return get_class_from_dynamic_module(reference, self.name, **self._hub_options)

    @cached_property
    def adapter_options(self) -> dict[str, Any] | None:
        """peft's config, if this is an adapter."""
        is_hub_model = not Path(self.name).exists() and self.file("config.json")
        if is_hub_model or not (path := self.file(ADAPTER_CONFIG)):
            return None
        with self.reading(ADAPTER_CONFIG):
            return dict(json.loads(path.read_bytes()))

    def base(self) -> "Source":
        """The model that this adapter was trained on; or this source, if it is no adapter."""
        if (options := self.adapter_options) is None:
            return self
        name = options.get("base_model_name_or_path")
        fix = f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to where that model is now."
        if not (name and isinstance(name, str)):
            raise UserError(f"{self}: this adapter does not name its base model. {fix}")
        if Path(name).is_absolute() and not Path(name).exists():
            raise UserError(f"{self}: this adapter needs its base model, {name}. {fix}")
        revision = options.get("revision") or "main"
        settings = replace(self.settings, model_name_or_path=name, model_revision=revision)
        base = Source(f"{self}: its base model", full_name(name), settings)
        if base.adapter_options is not None:
            raise UserError(f"{base} is an adapter too. Merge that with `hfgpt2 export`. {fix}")
        return base

    def for_tokenizer(self) -> "Source":
        """An adapter that has no tokenizer uses its base model's."""
        is_adapter = self.flag == "--model_name_or_path" and self._is_adapter()
        return self.base() if is_adapter and not self.file("tokenizer_config.json") else self

    def _is_adapter(self) -> bool:
        """For a source that may not exist, which its config then says better."""
        if not Path(self.name).exists():
            self.load(AutoConfig, "config")
        return self.adapter_options is not None

    def _adapted_config(self, options: dict[str, Any]) -> Any:
        """Ours say what the model was: it may have more tokens or positions, or another head."""
        if path := self.file(ADAPTED_MODEL_CONFIG):
            return self._load(str(path), AutoConfig, "config", options)
        config = self.base().load(AutoConfig, "config", **options)
        if (self.adapter_options or {}).get("task_type") == "SEQ_CLS":
            set_head(config, Head.CLASSIFIER)  # or its head would be left out
        return config

    @property
    def _hub_options(self) -> dict[str, Any]:
        settings = self.settings
        # Another repo does not have the model's revision.
        is_own = settings.from_scratch or self.name == settings.base_model
        revision = settings.model_revision if is_own else "main"
        options = {"cache_dir": settings.cache_dir, "revision": revision, "token": settings.token}
        is_offline = network.only_from_cache(self.name, settings.cache_dir, revision)
        return options | {"local_files_only": is_offline}

    def _load(self, name: str, auto_class: Any, what: str, options: dict[str, Any]) -> Any:
        trust = self.settings.trust_remote_code
        with self.reading(what), quiet():
            return auto_class.from_pretrained(
                name, trust_remote_code=trust, **self._hub_options, **options
            )

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (MemoryError, RunError):
            raise
        except Exception as error:  # A damaged file raises whatever its parser likes.
            if full := error_messages.full_disk(error):
                fix = "Free some disk, or choose another --cache_dir."
                raise RunError(
                    f"{self}: cannot store its {what} ({full.strerror}). {fix}"
                ) from error
            if error_messages.is_out_of_memory(error):
                raise RunError(f"{self}: not enough memory to load its {what}.") from error
            raise UserError(f"{self}: {self._explain(error, what)}") from error

    def _explain(self, error: BaseException, what: str) -> str:
        def caused_by(*kinds: type) -> bool:
            return any(isinstance(cause, kinds) for cause in causes(error))

        path, text = Path(self.name), " ".join(str(error).split())
        if error_messages.asks_for_trust(error):
            return "it comes with code of its own. If you trust that, add --trust_remote_code."
        if path.is_file() and what != "config":
            return "this is a file. Name the folder that holds it."
        if path.is_dir() and what == "config" and not (path / "config.json").exists():
            return "the folder has no config.json. Name a folder with a saved model."
        if not path.exists():
            if caused_by(hub_errors.HFValidationError):
                return "there is no such folder. Check the path."
            if caused_by(hub_errors.GatedRepoError):
                return "this model is gated. Accept its terms on the Hub, and run `hf auth login`."
            if network.status(error) == 403:
                return network.FORBIDDEN
            if caused_by(hub_errors.RevisionNotFoundError):
                return f"it has no revision {self.settings.model_revision}. Check --model_revision."
            if caused_by(hub_errors.RepositoryNotFoundError, hub_errors.HfHubHTTPError) and not any(
                getattr(getattr(cause, "response", None), "status_code", 0) >= 429
                for cause in causes(error)
            ):
                return (
                    "there is no such folder, and no such model on the Hub. "
                    "Check the spelling; for a private model, run `hf auth login`."
                )
            if self._hub_options["local_files_only"] or caused_by(
                hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled
            ):
                return (
                    "there is no such folder or earlier download, and the Hub cannot be reached. "
                    "Check the network and HF_HUB_OFFLINE, or name a local folder."
                )
        if error_messages.is_missing_file(error):
            fix = " To train from scratch, pass it as --config_name." if what == "weights" else ""
            return f"it has no {what}. Name a whole saved model.{fix}"
        return f"cannot read its {what} ({text[:300]}). Check that its files are whole."


def is_replaced_by_run(settings: ModelSettings, output_dir: Path) -> bool:
    """Whether a run in that folder may overwrite or delete these weights."""
    source, folder = Source.named_by(settings, "model_name_or_path"), output_dir.resolve()
    paths = [Path(each.name).resolve() for each in ((source, source.base()) if source else ())]
    return any(
        path == folder or (path.parent == folder and path.name.startswith("checkpoint-"))
        for path in paths
    )
