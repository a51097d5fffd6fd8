"""Tell an outage of the Hub from a refusal, and outlast it."""

import io
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, TypeVar

from hfgpt2.compat.error_messages import is_lost_connection
from hfgpt2.errors import causes

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Less than --ddp_timeout's default, for which the other ranks wait meanwhile.
READ_PATIENCE_SECONDS = 20 * 60
_LONGEST_PAUSE_SECONDS = 60
_PROBE_SECONDS = 5
_PROBE_LASTS_SECONDS = 60

FORBIDDEN = (
    "the Hub does not let your token read it (HTTP 403). A fine-grained token needs read access to "
    "this repo, or to gated ones: allow that in the token's settings, or use another token."
)


class _Waiting:
    """What the reads that began before a stop share. No lock, since a signal handler ends it."""

    is_over = False


_waiting = _Waiting()
_probes: dict[str, tuple[float, bool]] = {}


def stop_waiting() -> None:
    _waiting.is_over = True


@contextmanager
def waits_ended_afterwards() -> Iterator[None]:
    """A thread that reads ahead would otherwise keep the process alive for the whole outage."""
    global _waiting
    try:
        yield
    finally:
        stop_waiting()
        _waiting = _Waiting()


def status(error: BaseException) -> int | None:
    """The HTTP status behind an error, if there is one."""
    codes = (getattr(getattr(c, "response", None), "status_code", None) for c in causes(error))
    return next(filter(None, codes), None)


def is_outage(error: BaseException) -> bool:
    """Whether the same request may succeed later."""
    from huggingface_hub import is_offline_mode

    if is_offline_mode():
        return False
    if code := status(error):
        return _is_passing(code)
    return is_lost_connection(error)


def _is_passing(code: int) -> bool:
    return code in (408, 429) or code >= 500


@contextmanager
def unless_absent() -> Iterator[None]:
    """Pass over a file that the repo lacks. The client raises the same kind of error when it could
    not find out."""
    from huggingface_hub.errors import EntryNotFoundError

    try:
        yield
    except EntryNotFoundError as error:
        if is_outage(error) or status(error) == 403:
            raise


def hub_answers(repo: str, repo_type: str | None = None) -> bool:
    """One quick try. The libraries would spend half a minute on each file that they look for."""
    from huggingface_hub import constants, get_session, hf_hub_url, is_offline_mode

    if is_offline_mode():
        return False
    expiry, answers = _probes.get(constants.ENDPOINT, (0.0, False))
    if time.monotonic() >= expiry:
        url = hf_hub_url(repo, "README.md", repo_type=repo_type)
        try:
            response = get_session().head(url, timeout=_PROBE_SECONDS, follow_redirects=False)
            answers = not _is_passing(response.status_code)
        except Exception as error:
            if not is_outage(error):
                raise
            answers = False
        if not answers:
            logger.warning("the Hub does not answer, so earlier downloads are used as they are.")
        _probes[constants.ENDPOINT] = time.monotonic() + _PROBE_LASTS_SECONDS, answers
    return answers


def only_from_cache(name: str, cache_dir: str | None, revision: str) -> bool:
    """Whether to take a model as it was last downloaded. A new one is worth the retries."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        files = ("config.json", "tokenizer_config.json", "adapter_config.json")
        found = [try_to_load_from_cache(name, file, cache_dir, revision) for file in files]
    except HFValidationError:  # a folder
        return False
    return any(isinstance(path, str) for path in found) and not hub_answers(name)


def patiently(work: Callable[[], T], what: str, seconds: float | None = None) -> T:
    """Try again through an outage, for `seconds`; by default, for minutes, or until a stop."""
    waiting = _waiting if seconds is None else _Waiting()
    deadline = time.monotonic() + (READ_PATIENCE_SECONDS if seconds is None else seconds)
    pause = 1
    while True:
        try:
            return work()
        except Exception as error:
            left = deadline - time.monotonic()
            if not is_outage(error) or left <= 0 or waiting.is_over:
                raise
            logger.warning(
                "%s: the Hub does not answer. Trying again, for up to %.0f more minutes.",
                *(what, max(1, left / 60)),
            )
            until = time.monotonic() + min(pause, left)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            while time.monotonic() < until:
                if waiting.is_over:
                    raise
                time.sleep(0.1)


def open_patiently(url: str, token: str | None, what: str) -> BinaryIO:
    """A file on the Hub, each piece of which is fetched patiently."""
    from huggingface_hub import HfFileSystem

    file = patiently(partial(HfFileSystem(token=token).open, url, "rb"), what)
    return io.BufferedReader(_PatientFile(file, what), 1 << 16)


class _PatientFile(io.RawIOBase):
    def __init__(self, file: BinaryIO, what: str) -> None:
        self._file, self._what = file, what

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        # A read that fails leaves the file's position where it was.
        data = patiently(partial(self._file.read, len(memoryview(buffer))), self._what)
        memoryview(buffer)[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return self._file.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()
