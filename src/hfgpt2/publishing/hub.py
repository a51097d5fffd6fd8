"""Push models and checkpoints to the Hugging Face Hub, and fetch checkpoints back."""

import logging
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from hfgpt2.errors import RunError, UserError
from hfgpt2.publishing import card
from hfgpt2.publishing.uploader import Uploader
from hfgpt2.settings.hub import HubSettings
from hfgpt2.storage import atomic, manifest, network, shards
from hfgpt2.storage.record import RunRecord, read_record
from hfgpt2.storage.stored import ADAPTER_FILES

log = logging.getLogger(__name__)

T = TypeVar("T")
_Change = CommitOperationAdd | CommitOperationDelete

_LATEST = "latest-checkpoint.txt"
_FILES_IN_A_COMMIT = 90  # The Hub asks for fewer than 100, and times out on many more.
UPLOAD_PATIENCE_SECONDS = 5 * 60
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")
_BESIDE_WEIGHTS = re.compile(
    r"(generation_|tokenizer_)?config\.json|(tokenizer|vocab|special_tokens_map|added_tokens)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model|chat_template\.jinja"
    r"|(configuration|modeling|tokenization)_\w+\.py"
)


def model_files(folder: Path) -> list[str]:
    """The weights, config and tokenizer among a folder's files."""
    return sorted(
        path.name
        for path in folder.iterdir()
        if _is_of_model(path.name) or _BESIDE_WEIGHTS.fullmatch(path.name)
    )


def _is_of_model(name: str) -> bool:
    """Left in a repo, an old adapter would be applied to a new model, or an old config mislead."""
    return shards.is_shard_file(name, "model") or name in (*ADAPTER_FILES, "config.json")


class Hub:
    """One repo, as one rank of one run sees it."""

    def __init__(self, settings: HubSettings, output_dir: str | Path, token: str | None = None):
        self._settings = settings
        self._name = settings.hub_model_id or Path(output_dir).resolve().name
        self._token = settings.hub_token or token
        self._api = HfApi(token=self._token)
        self._branch = settings.hub_revision or "main"
        # A branch of their own keeps checkpoints out of downloads and clones of the model.
        suffix = "" if self._branch == "main" else f"-{self._branch}"
        self._checkpoint_branch = f"hfgpt2-checkpoints{suffix}"
        self._sends_checkpoints = settings.hub_strategy in ("checkpoint", "all_checkpoints")
        self.is_private = settings.hub_private_repo  # An existing repo may say otherwise.
        self._uploader = Uploader(self._upload_snapshot, Path(output_dir) / ".hub-uploads")

    def check_access(self) -> None:
        """Create the repo if need be, and prove that the token can write to it."""
        _ = self.repo_id

    @cached_property
    def repo_id(self) -> str:
        login = "Run `hf auth login` with a write token, or set HF_TOKEN."
        if not (self._token or get_token()):
            raise UserError(f"--push_to_hub: you are not logged in to the Hub. {login}")
        try:
            return self._open_repo()
        except HFValidationError as error:
            raise UserError(
                f"--hub_model_id: {self._name!r} cannot name a repo. Give NAME or OWNER/NAME, "
                "made of letters, digits, '-', '_' and '.'."
            ) from error
        except Exception as error:  # The client's network errors share no base of their own.
            if _status(error) in (401, 403, 404):
                raise UserError(
                    f"--push_to_hub: your token cannot write to {self._name}. {login} "
                    "Or choose another --hub_model_id."
                ) from error
            raise UserError(
                f"--push_to_hub: cannot open {self._name} on the Hub ({self._cause(error)}). "
                "Check the network, or leave the flag out and push later with `hfgpt2 export`."
            ) from error

    def _open_repo(self) -> str:
        private = self._settings.hub_private_repo
        repo_id = self._api.create_repo(self._name, private=private, exist_ok=True).repo_id
        # create_repo passes for any repo that the token can read.
        with _unless_absent():
            self._api.auth_check(repo_id, write=True)
        if self._branch != "main":
            self._api.create_branch(repo_id, branch=self._branch, exist_ok=True)
        # The first step of every commit. It stores nothing.
        probe = CommitOperationAdd("config.json", b"{}")
        self._api.preupload_lfs_files(repo_id, [probe], revision=self._branch)
        if self._settings.hub_strategy != "end":
            self.is_private = bool(self._api.model_info(repo_id).private)
        if self._sends_checkpoints and not self.is_private:
            log.warning(
                "%s is public, and so are its checkpoints, with the settings and local paths in "
                "their run.json.",
                repo_id,
            )
        return repo_id

    def push_model(self, folder: str | Path) -> str:
        """Upload the model, tokenizer and card, and return the repo's address."""
        folder = Path(folder)
        if not any(name.endswith(".safetensors") for name in model_files(folder)):
            raise UserError(f"{folder}: it has no weights, so a push would only delete the Hub's.")
        self.wait()  # Or an older model could land on top of this one.
        repo_id = self.repo_id
        try:
            self._commit_model(folder, "Upload the model")
        except Exception as error:
            login = " (log in first, or add --hub_token)" if self._token else ""
            raise RunError(
                f"The upload to {repo_id} failed ({self._cause(error)}). The model is safe in "
                f"{folder}. To try again{login}, run:\n  {self._retry_command(folder)}"
            ) from error
        return f"{self._api.endpoint}/{repo_id}"

    def push_beside(self, folder: Path, names: Sequence[str], fallback_card: str) -> str:
        """Make the repo's files of these names the folder's, and return its address. Its other
        files stay, and so does its card if it has one."""
        repo_id = self.repo_id
        files: dict[str, Path | bytes] = {n: folder / n for n in names if (folder / n).exists()}
        try:
            present = self._patiently(partial(self._list, self._branch))
            if card.NAME not in present:
                files[card.NAME] = fallback_card.encode()
            stale = [name for name in names if name in present and name not in files]
            changes = [*map(CommitOperationDelete, stale), *_additions(files, last=names[0])]
            self._commit(self._branch, f"Upload {names[0]}", changes)
        except Exception as error:
            raise RunError(
                f"The upload to {repo_id} failed ({self._cause(error)}). The model is safe in "
                f"{folder}. To try again, repeat the command with --overwrite_output_dir."
            ) from error
        return f"{self._api.endpoint}/{repo_id}"

    def _retry_command(self, folder: Path) -> str:
        words = ["hfgpt2", "export", str(folder.absolute()), "--push_to_hub"]
        words += ["--hub_model_id", self.repo_id]
        if self._settings.hub_revision:
            words += ["--hub_revision", self._settings.hub_revision]
        if not self._settings.hub_private_repo:
            words += ["--hub_private_repo", "false"]
        return shlex.join(words)

    def _commit_model(self, folder: Path, message: str) -> None:
        files: dict[str, Path | bytes] = {name: folder / name for name in model_files(folder)}
        if (folder / card.NAME).exists():
            text = (folder / card.NAME).read_bytes()
            files[card.NAME] = text.replace(card.ANY_MODEL.encode(), self.repo_id.encode())
        else:
            files[card.NAME] = card.card_text(read_record(folder), self.repo_id).encode()
        # A single weights file from an earlier push would be loaded in place of new shards.
        present = self._patiently(partial(self._list, self._branch))
        stale = [name for name in present if _is_of_model(name) and name not in files]
        changes = [*map(CommitOperationDelete, stale), *_additions(files, last="config.json")]
        if len(changes) > _FILES_IN_A_COMMIT and "config.json" in files.keys() & present:
            # Between two commits, old and new shards would load as one model.
            changes.insert(0, CommitOperationDelete("config.json"))
        self._commit(self._branch, message, changes)

    def push_checkpoint(self, folder: str | Path) -> None:
        """Start to upload a sealed checkpoint, which the caller may then delete at any time."""
        folder = Path(folder)
        if self._settings.hub_strategy == "end":
            return
        try:
            if self._sends_checkpoints:
                files = [*manifest.listed_files(folder), manifest.NAME]
            else:
                files = [*model_files(folder), *(path.name for path in folder.glob("run.json"))]
            self._uploader.submit(folder, files)
        except OSError as error:
            log.warning("%s was not uploaded (%s). Training goes on.", folder.name, error)

    def wait(self) -> None:
        self._uploader.wait()

    def _upload_snapshot(self, folder: Path) -> None:
        try:
            if self._sends_checkpoints:
                self._commit_checkpoint(folder)
            else:
                self._commit_model(folder, f"Upload the model of {folder.name}")
        except Exception as error:
            raise RunError(self._cause(error)) from error

    def _commit_checkpoint(self, folder: Path) -> None:
        branch, keep_one = self._checkpoint_branch, self._settings.hub_strategy == "checkpoint"
        self._patiently(
            partial(self._api.create_branch, self.repo_id, branch=branch, exist_ok=True)
        )
        files: dict[str, Path | bytes] = {_LATEST: folder.name.encode()}
        for name in [*manifest.listed_files(folder), manifest.NAME]:
            files[f"{folder.name}/{name}"] = folder / name
        replaced = _CHECKPOINT.pattern if keep_one else re.escape(folder.name)
        present = self._patiently(partial(self._list, branch))
        stale = [name for name in present if re.match(f"{replaced}/", name) and name not in files]
        # The older checkpoint stays whole until the pointer has moved to the new one.
        changes = [*_additions(files, last=_LATEST), *map(CommitOperationDelete, stale)]
        self._commit(branch, f"Upload {folder.name}", changes)
        if keep_one:
            # History would keep every older checkpoint in the account's storage.
            try:
                self._api.super_squash_history(self.repo_id, branch=branch)
            except HfHubHTTPError as error:
                log.warning("Older checkpoints stay in %s (%s).", branch, self._cause(error))

    def fetch_checkpoint(self, output_dir: str | Path) -> Path | None:
        """Download the newest whole checkpoint into `output_dir`; None if the Hub has none."""
        if not self._sends_checkpoints:
            return None
        with self._fetching(Path(output_dir)) as scratch:
            return self._fetch_newest(scratch, Path(output_dir))

    def latest_record(self, output_dir: str | Path) -> RunRecord:
        """The run.json of the checkpoint that was uploaded last; empty if the Hub has none."""
        if not self._sends_checkpoints:
            return {}
        with self._fetching(Path(output_dir)) as scratch:
            remote = self._list(self._checkpoint_branch)
            for step in self._steps(remote, scratch):
                if (name := f"checkpoint-{step}/run.json") in remote:
                    try:
                        return read_record(self._download(name, scratch).parent)
                    except UserError as error:
                        if not error.__cause__:  # It is of a later release, and not damaged.
                            raise
        return {}

    @contextmanager
    def _fetching(self, output_dir: Path) -> Iterator[Path]:
        repo_id = self.repo_id
        try:
            with atomic.scratch_folder(output_dir / "download") as scratch:
                yield scratch
        except UserError:
            raise
        except Exception as error:
            # To start from nothing instead would overwrite the checkpoint that is up there.
            raise RunError(
                f"Cannot fetch the checkpoint from {repo_id} ({self._cause(error)}). Run the "
                "command again, name a checkpoint on disk with --resume_from_checkpoint, or start "
                "over with --resume_from_checkpoint false."
            ) from error

    def _download(self, name: str, scratch: Path) -> Path:
        where: dict[str, Any] = {"revision": self._checkpoint_branch, "local_dir": scratch}
        self._patiently(partial(self._api.hf_hub_download, self.repo_id, name, **where))
        return scratch / name

    def _steps(self, remote: list[str], scratch: Path) -> list[int]:
        """Of the Hub's checkpoints, newest first."""
        if _LATEST not in remote:
            return []
        # Higher numbers than the latest upload belong to a run that was started over.
        latest = int(self._download(_LATEST, scratch).read_text().removeprefix("checkpoint-"))
        steps = {int(match[1]) for name in remote if (match := _CHECKPOINT.match(name))}
        return sorted((step for step in steps if step <= latest), reverse=True)

    def _fetch_newest(self, scratch: Path, output_dir: Path) -> Path | None:
        remote = self._list(self._checkpoint_branch)
        for step in self._steps(remote, scratch):
            folder = scratch / f"checkpoint-{step}"
            log.info("Fetching %s from %s.", folder.name, self.repo_id)
            for name in remote:
                if name.startswith(f"{folder.name}/"):
                    self._download(name, scratch)
            if problem := manifest.damage(folder):
                log.warning("Skipping %s on the Hub: %s.", folder.name, problem)
                atomic.remove_folder(folder)
                continue
            with atomic.whole_folder(output_dir / folder.name) as target:
                atomic.move(folder, target)
            return output_dir / folder.name
        return None

    def _list(self, branch: str) -> list[str]:
        with _unless_absent():
            return self._api.list_repo_files(self.repo_id, revision=branch)
        return []

    def _commit(self, branch: str, message: str, changes: Sequence[_Change]) -> None:
        starts = range(0, len(changes), _FILES_IN_A_COMMIT)
        if len(starts) > 1:  # The slow part comes first, so that the commits follow each other.
            added = [change for change in changes if isinstance(change, CommitOperationAdd)]
            upload = partial(self._api.preupload_lfs_files, self.repo_id, added, revision=branch)
            self._patiently(upload)
        for number, start in enumerate(starts, 1):
            title = f"{message} ({number} of {len(starts)})" if len(starts) > 1 else message
            part = changes[start : start + _FILES_IN_A_COMMIT]
            self._patiently(partial(self._commit_part, branch, title, part))

    def _commit_part(self, branch: str, title: str, changes: Sequence[_Change]) -> None:
        """A commit whose answer was lost may have landed, and a file cannot be deleted twice."""
        if any(isinstance(change, CommitOperationDelete) for change in changes):
            present = set(self._list(branch))
            changes = [
                change
                for change in changes
                if isinstance(change, CommitOperationAdd) or change.path_in_repo in present
            ]
        if changes:
            self._api.create_commit(self.repo_id, changes, commit_message=title, revision=branch)

    def _patiently(self, request: Callable[[], T]) -> T:
        return network.patiently(request, self.repo_id, UPLOAD_PATIENCE_SECONDS)

    def _cause(self, error: BaseException) -> str:
        if isinstance(error.__cause__, HfHubHTTPError):
            error = error.__cause__
        if isinstance(error, HfHubHTTPError):
            # Its own text spans lines, and may hold a signed upload address.
            return f"HTTP {_status(error)}: {error.server_message or error.response.reason_phrase}"
        text = " ".join(str(error).split()) or type(error).__name__
        return text.replace(self._token or get_token() or "hf_***", "hf_***")


def _additions(files: dict[str, Path | bytes], last: str) -> list[_Change]:
    names = sorted(files, key=lambda name: name == last)
    return [CommitOperationAdd(name, files[name]) for name in names]


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, HfHubHTTPError) else None


@contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        if _status(error) != 404:
            raise
