"""Training without tokenizing first. The seed shuffles the files, and the blocks inside windows
of fixed size; only then is a batch split among the ranks. So a few numbers say where a run is."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, islice
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from hfgpt2.data.order.blocks import Block, Blocks, E, Examples
from hfgpt2.data.order.steps import (
    BatchPlan,
    Draw,
    DrawnData,
    Pick,
    Step,
    make_step,
    permutation,
    shuffled,
    split,
    too_few_blocks,
)
from hfgpt2.data.read.documents import Reader, needs_end, read_pieces
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.read.text_files import Tally
from hfgpt2.data.splits import (
    HELD_OUT_MOST_TOKENS,
    TokenSplit,
    held_out_size,
    names_of,
    no_text,
    note_narrow_hold_out,
    report_findings,
)
from hfgpt2.data.store.cache import digest
from hfgpt2.data.store.encoder import Encoder, Piece
from hfgpt2.data.store.tokenizing import encode_chunks, estimated_tokens, in_chunks
from hfgpt2.data.store.tokens import Tokens
from hfgpt2.errors import UserError
from hfgpt2.settings.data import DataSettings

WINDOW_CHARACTERS = 1 << 24
_PIECE_CHARACTERS = 1 << 14  # small, since whole pieces are held out
_CHARACTERS_PER_TOKEN = 4.4

T = TypeVar("T")


class Bookmark(NamedTuple):
    file: int
    piece: int


class _Turn(NamedTuple, Generic[E]):
    """A block's turn in its window. Only the rank that gets it reads the block."""

    window: Bookmark
    number: int
    read: Callable[[int], E]


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """A thread makes the next item while this one is used."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


class WindowedStream(DrawnData[E], Generic[T, E]):
    """The order of any stream. Files are read as pieces of type T, and a window of those becomes
    examples of type E."""

    def __init__(self, sources: Sequence[DataFile], settings: DataSettings, window: int) -> None:
        self._sources, self._settings, self._window_characters = sources, settings, window
        self._reported: set[str] = set()
        self.start = Bookmark(0, 0)  # what comes before is held out

    @abstractmethod
    def _read(self, source: DataFile, tally: Tally) -> Iterator[T]: ...

    @abstractmethod
    def _characters(self, piece: T) -> int: ...

    @abstractmethod
    def _examples(self, pieces: list[T]) -> Examples[E]: ...

    def steps_per_epoch(self, plan: BatchPlan) -> None:
        return None

    def draws(
        self, plan: BatchPlan, start_step: int, position: dict[str, int] | None = None
    ) -> Iterator[Draw[E]]:
        batches = islice(self._global_batches(plan, position), 0 if position else start_step, None)
        for turns, after in batches:
            shares = [[turn.read(turn.number) for turn in share] for share in split(turns, plan)]
            yield Draw(shares, after)

    def picks(self, plan: BatchPlan, position: dict[str, int] | None) -> Iterator[Pick[E]]:
        for (turn,), after in self._global_batches(plan, position):
            yield Pick(partial(turn.read, turn.number), after)

    def _global_batches(
        self, plan: BatchPlan, position: dict[str, int] | None
    ) -> Iterator[tuple[list[_Turn[E]], dict[str, int]]]:
        beginning = {"epoch": 0, "file": 0, "piece": 0, "block": 0, "seen": 0}
        position = position or beginning
        for epoch in count(position["epoch"]):
            if epoch > position["epoch"]:
                position = beginning | {"epoch": epoch}
            limit = self._settings.max_train_samples
            turns = islice(self._turns(plan, position), limit and max(limit - position["seen"], 0))
            seen = position["seen"]
            while batch := list(islice(turns, plan.global_batch)):
                seen += len(batch)
                if len(batch) == plan.global_batch or not plan.drop_last:
                    last = batch[-1]
                    after = {"epoch": epoch, **last.window._asdict(), "block": last.number + 1}
                    yield batch, after | {"seen": seen}
            if not seen:
                raise no_text(self._sources)
            if plan.drop_last and seen < plan.global_batch:
                raise too_few_blocks(seen, plan)

    def _turns(self, plan: BatchPlan, position: dict[str, int]) -> Iterator[_Turn[E]]:
        """The rest of an epoch."""
        epoch, first = position["epoch"], position["block"]
        # With a limit, every epoch takes the same blocks.
        shuffle = 0 if self._settings.max_train_samples else epoch
        order = map(permutation(len(self._sources), plan, shuffle), range(len(self._sources)))
        # While one window trains, the next is tokenized, and the one after that is read.
        texts = _one_ahead(
            self._windows(list(order), Bookmark(position["file"], position["piece"]))
        )
        windows = ((place, self._examples(pieces)) for place, pieces in texts)
        for place, blocks in _one_ahead(windows):
            read = partial(shuffled, blocks, permutation(len(blocks), plan, shuffle, *place))
            yield from (_Turn(place, number, read) for number in range(first, len(blocks)))
            first = 0

    def _windows(self, order: Sequence[int], start: Bookmark) -> Iterator[tuple[Bookmark, list[T]]]:
        tally = Tally()
        pieces = self._pieces(tally, order, start)
        windows = 0
        for place, first in pieces:
            window, size = [first], self._characters(first)
            while size < self._window_characters and (following := next(pieces, None)):
                window.append(following[1])
                size += self._characters(following[1])
            self._report("The stream's first window", tally)
            windows += 1
            yield place, window
        if windows > 1:
            self._report("The stream, up to its end", tally)

    def _report(self, name: str, tally: Tally) -> None:
        if name not in self._reported:
            self._reported.add(name)
            report_findings(name, tally)

    def _from_start(self) -> Iterator[tuple[Bookmark, T]]:
        """In the files' own order."""
        return self._pieces(Tally(), range(len(self._sources)), self.start)

    def _pieces(
        self, tally: Tally, order: Sequence[int], start: Bookmark
    ) -> Iterator[tuple[Bookmark, T]]:
        """Earlier files are not opened; earlier pieces of this one are read, but not tokenized."""
        for turn in range(start.file, len(order)):
            file = order[turn]
            if file < self.start.file:
                continue
            for index, piece in enumerate(self._read(self._sources[file], tally)):
                if (turn, index) >= start and (file, index) >= self.start:
                    yield Bookmark(turn, index), piece


class Stream(WindowedStream[Piece, Block]):
    """Of text."""

    def __init__(
        self,
        sources: Sequence[DataFile],
        settings: DataSettings,
        encoder: Encoder,
        cut_blocks: Callable[[Tokens], Blocks],
    ) -> None:
        super().__init__(sources, settings, WINDOW_CHARACTERS)
        self._encoder, self._cut_blocks = encoder, cut_blocks
        self._ends_texts = any(map(needs_end, sources))  # any file may come next
        self._size = int(estimated_tokens(sources) * _CHARACTERS_PER_TOKEN)
        encoder.expect(self._size)
        # An empty source or a wrong column should stop the run before the model is built.
        if next(self._from_start(), None) is None:
            raise no_text(sources)

    def hold_out(self) -> TokenSplit:
        """Take the first documents for validation. The data's size is known from its files' sizes
        only, unless it is so small that it ends here."""
        most = int(HELD_OUT_MOST_TOKENS * _CHARACTERS_PER_TOKEN)
        wanted = held_out_size(self._size, self._settings, most)
        head, size = [], 0
        for place, piece in self._from_start():
            head.append((place, piece))
            if size > max(wanted, WINDOW_CHARACTERS):
                break
            size += len(piece.text)
        else:
            wanted = held_out_size(size, self._settings, most)
        if len(head) < 2:
            raise UserError(
                f"{names_of(self._sources)}: it is too small to stream with a part held out. Drop "
                "--streaming, or give a --validation_file."
            )
        sizes = np.cumsum([len(piece.text) for _, piece in head])
        taken = min(int(np.searchsorted(sizes, wanted)) + 1, len(head) - 1)
        self.start = head[taken][0]
        held_files = self._sources[: head[taken - 1][0].file + 1]
        note_narrow_hold_out(held_files, self._sources, self._settings)
        pieces = [piece for _, piece in head[:taken]]
        documents = sum(piece.ends for piece in pieces[:-1]) + 1
        tokens = self._encode(pieces)
        return TokenSplit(tokens, documents, digest(pieces, self._encoder.fingerprint))

    def beginning(self) -> Tokens:
        """The first training text."""
        pieces, size = [], 0
        for _, piece in self._from_start():
            pieces.append(piece)
            if (size := size + len(piece.text)) >= WINDOW_CHARACTERS // 4:
                break
        return self._encode(pieces)

    def _read(self, source: DataFile, tally: Tally) -> Iterator[Piece]:
        reader = Reader(self._settings, self._encoder.end_text, tally)
        return read_pieces(
            reader, source, self._encoder, more_follows=self._ends_texts, size=_PIECE_CHARACTERS
        )

    def _characters(self, piece: Piece) -> int:
        return len(piece.text)

    def _examples(self, pieces: list[Piece]) -> Blocks:
        return self._cut_blocks(self._encode(pieces))

    def _step(self, draw: Draw[Block]) -> Step:
        return make_step(draw.shares, self._settings.packing == "isolated", draw.position)

    def _encode(self, pieces: list[Piece]) -> Tokens:
        workers = self._settings.preprocessing_num_workers
        return Tokens(list(encode_chunks(in_chunks(pieces), self._encoder, workers)))
