"""The files behind --dataset_name. `datasets` finds the splits; we read their files as any
others, so that no second copy of the text is stored."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from hfgpt2.data.read.finding import folder_files
from hfgpt2.data.read.sources import DataFile, classify, local_source
from hfgpt2.data.store.cache import DataCache, digest, write_json
from hfgpt2.errors import RunError, UserError
from hfgpt2.settings.data import DataSettings
from hfgpt2.settings.paths import user_path
from hfgpt2.storage import network
from hfgpt2.storage.run_files import splits_without_run_files, without_run_files
from hfgpt2.wording import counted

logger = logging.getLogger(__name__)

# The Hub no longer answers to names without an owner.
_CURRENT_IDS = {
    "openwebtext": "Skylion007/openwebtext",
    "wikitext": "Salesforce/wikitext",
    "c4": "allenai/c4",
    "imdb": "stanfordnlp/imdb",
}
_VALIDATION_SPLITS = ("validation", "valid", "val", "dev")
_CARD_FILES = ("README.md", "dataset_info.json", "dataset_infos.json")


@dataclass(frozen=True)
class HubFile(DataFile):
    repo: str
    revision: str
    blob: str
    streamed: bool
    cache_dir: str | None
    token: str | None = field(repr=False)

    def open(self) -> BinaryIO:
        from huggingface_hub import hf_hub_download

        if self.streamed:
            url = f"datasets/{self.repo}@{self.revision}/{self.path}"
            return network.open_patiently(url, self.token, self.name)
        download = partial(hf_hub_download, self.repo, self.path, token=self.token, **self._where())
        return Path(network.patiently(download, self.name)).open("rb")

    def _where(self) -> dict[str, Any]:
        return {"repo_type": "dataset", "revision": self.revision, "cache_dir": self.cache_dir}

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except RunError:
            raise
        except Exception as error:  # The HTTP client's errors share no base that we can import.
            raise RunError(
                f"{self.name}: reading it from the Hub failed ({error}). Run the same command "
                "again to continue."
            ) from error

    def download_folder(self) -> Path | None:
        from huggingface_hub import constants, try_to_load_from_cache

        if self.streamed or try_to_load_from_cache(self.repo, self.path, **self._where()):
            return None
        return user_path(self.cache_dir or constants.HF_HUB_CACHE)

    def digest(self, cache: DataCache) -> str:
        return self.blob


def hub_id(name: str | None) -> str | None:
    """None for a local folder."""
    if name is None or user_path(name).exists():
        return None
    return _CURRENT_IDS.get(name.lower(), name)


def find_splits(
    settings: DataSettings, cache: DataCache, cache_dir: str | None, token: str | None
) -> tuple[list[DataFile], list[DataFile]]:
    """The training and the validation files."""
    assert settings.dataset_name
    splits: dict[str, list[DataFile]]
    if repo := hub_id(settings.dataset_name):
        if repo != settings.dataset_name:
            logger.info("--dataset_name %s is now %s.", settings.dataset_name, repo)
        access: dict[str, Any] = {
            "streamed": settings.streaming,
            "cache_dir": cache_dir,
            "token": token,
        }
        splits = {
            split: [_hub_file(repo, **file | access) for file in files]
            for split, files in _hub_listing(repo, settings, cache, token).items()
        }
    else:
        splits = {
            split: [local_source(Path(file), settings.input_format) for file in files]
            for split, files in _local_listing(settings, cache).items()
        }
    validation = next((splits[name] for name in _VALIDATION_SPLITS if name in splits), [])
    if "train" not in splits and not validation:
        raise UserError(
            f"--dataset_name {settings.dataset_name}: it has no train split, only "
            f"{', '.join(splits)}. Name the files with --train_file."
        )
    return splits.get("train", []), validation


def _hub_file(repo: str, path: str, **details: Any) -> HubFile:
    kind, compression = classify(path)
    if kind not in ("text", "csv", "json", "fasta", "parquet", "arrow"):
        raise UserError(
            f"--dataset_name {repo}: {path} is not a kind that can be read from the Hub. Download "
            "and unpack the files, and name them with --train_file."
        )
    return HubFile(f"{repo}/{path}", path, kind, compression, repo=repo, **details)


def _local_listing(settings: DataSettings, cache: DataCache) -> dict[str, list[Any]]:
    folder = user_path(str(settings.dataset_name))
    if not folder.is_dir():
        raise UserError(f"--dataset_name {folder}: this is a file. Give it as --train_file.")
    if settings.dataset_revision:
        raise UserError(f"--dataset_revision: {folder} is a local folder. Leave the flag out.")
    present = without_run_files(folder_files(folder, cache))
    if folder / "train.bin" in present:
        return {
            name: [path] for name in ("train", "val") if (path := folder / f"{name}.bin") in present
        }
    if (folder / "state.json").exists():  # Dataset.save_to_disk
        return {"train": _saved_files(folder)}
    if (folder / "dataset_dict.json").exists():
        return {
            state.parent.name: _saved_files(state.parent) for state in folder.glob("*/state.json")
        }
    try:
        find = partial(_data_files, settings=settings, cache=cache, token=None)
        splits = splits_without_run_files(folder, present, find)
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(
            f"--dataset_name {folder}: {error} Or name the files with --train_file."
        ) from error
    # `datasets` keeps only the commonest kind and, if any name tells a split, only such names.
    listed = {Path(file).resolve() for files in splits.values() for file in files}
    others = [
        file
        for file in present
        if classify(file.name)[0] and file.name not in _CARD_FILES and file.resolve() not in listed
    ]
    if others and not settings.dataset_config_name:
        logger.warning(
            "%s: skipped %s in no split, such as %s. --train_file reads any file.",
            *(
                folder,
                counted(len(others), "file that is", "files that are"),
                min(others).relative_to(folder),
            ),
        )
    return splits


def _saved_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("data-*.arrow"))


def _data_files(
    name: str, settings: DataSettings, cache: DataCache, token: str | None
) -> dict[str, list[str]]:
    from datasets import load_dataset_builder

    builder = load_dataset_builder(
        name,
        settings.dataset_config_name,
        cache_dir=str(cache.folder),
        token=token,
        revision=settings.dataset_revision,
    )
    if not builder.config.data_files:
        raise ConnectionError("its files cannot be listed")
    return {str(split): list(files) for split, files in builder.config.data_files.items()}


def _hub_listing(
    repo: str, settings: DataSettings, cache: DataCache, token: str | None
) -> dict[str, list[dict[str, Any]]]:
    """The last listing is kept, so that what is already tokenized also trains offline."""
    from huggingface_hub import HfFileSystem

    hub = HfFileSystem(token=token)

    def describe(url: str) -> dict[str, Any]:
        place: Any = hub.resolve_path(url)
        info = hub.info(url)
        details = {"size": info["size"], "blob": info["blob_id"]}
        return {"path": place.path_in_repo, "revision": place.revision, **details}

    listed = f"{repo}@{settings.dataset_revision}" if settings.dataset_revision else repo
    with cache.entry(f"listing-{digest(listed, settings.dataset_config_name)}.json") as memo:
        if memo.exists() and not network.hub_answers(repo, "dataset"):
            logger.warning("%s: the Hub does not answer; using its files as last listed.", repo)
            return json.loads(memo.read_bytes())
        try:
            splits = _data_files(repo, settings, cache, token)
            write_json(memo, {name: list(map(describe, urls)) for name, urls in splits.items()})
        except (ValueError, RuntimeError) as error:
            raise UserError(
                f"--dataset_name {repo}: {error}\nCheck the name and --dataset_config_name."
            ) from error
        except Exception as error:
            if not (isinstance(error, OSError) or network.is_outage(error)):
                raise
            if not memo.exists() and network.status(error) == 403:
                raise UserError(f"--dataset_name {repo}: {network.FORBIDDEN}") from error
            if not memo.exists():
                raise UserError(
                    f"--dataset_name {repo}: it is no local folder, and the Hub does not give it "
                    f"({error}). Check the name, the network and, for a private one, --token."
                ) from error
            logger.warning("%s: the Hub does not answer; using its files as last listed.", repo)
        return json.loads(memo.read_bytes())
