"""Parquet and Arrow, a few rows at a time and only the columns that are needed."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, BinaryIO

from hfgpt2.data.read.columns import choose_column, joined_text, matching, steps_of, values_at
from hfgpt2.data.read.sources import DataFile
from hfgpt2.data.read.text_files import Tally
from hfgpt2.errors import UserError
from hfgpt2.settings.limits import check_row_size

if TYPE_CHECKING:
    import pyarrow as pa

_FEATHER_MAGIC = b"ARROW1"


class ArrowFile:
    def __init__(self, raw: BinaryIO, kind: str) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        self._parquet = None
        if kind == "parquet":
            # With a buffer, a row group of any size is read a page at a time.
            self._parquet = pq.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
            self.schema = self._parquet.schema_arrow
            return
        is_feather = raw.read(len(_FEATHER_MAGIC)) == _FEATHER_MAGIC
        raw.seek(0)
        reader = pa.ipc.open_file(raw) if is_feather else pa.ipc.open_stream(raw)
        self.schema = reader.schema
        self._batches = (
            map(reader.get_batch, range(reader.num_record_batches)) if is_feather else reader
        )

    def rows(self, columns: Sequence[str] | None = None) -> Iterator[tuple[object, ...]]:
        batches = (
            self._parquet.iter_batches(batch_size=256, columns=columns, use_threads=False)
            if self._parquet
            else self._batches
        )
        for batch in batches:
            arrays = map(batch.column, columns) if columns else batch.columns
            yield from zip(*(a.to_pylist(maps_as_pydicts="lossy") for a in arrays), strict=True)


def read_arrow(raw: BinaryIO, source: DataFile, wanted: str | None, tally: Tally) -> Iterator[str]:
    table = ArrowFile(raw, source.kind)
    column, steps = _choose(source.name, table.schema, wanted, tally)
    for number, (cell,) in enumerate(table.rows([column]), 1):
        place = f"{source.name}, row {number}"
        if not isinstance(cell, str):
            cell = joined_text(values_at(cell, steps), wanted or column, place)
        check_row_size(len(cell), place)
        yield cell


def _choose(
    name: str, schema: "pa.Schema", wanted: str | None, tally: Tally
) -> tuple[str, list[str]]:
    """The column, and the steps from there to the text."""
    import pyarrow as pa

    paths = [list(_text_paths(field.type, field.name)) for field in schema]
    deep = [at for at, kind in enumerate(schema.types) if pa.types.is_nested(kind)]
    with_prose = [
        at
        for at, kind in enumerate(schema.types)
        if paths[at] and not (at in deep or _is_binary(kind))
    ]
    nested = [path for at, own in enumerate(paths) if at not in with_prose for path in own]
    if wanted and (steps := steps_of(wanted)):
        is_path = not matching(schema.names, wanted)
        found = matching(schema.names, steps[0] if is_path else wanted)
        keys = ".".join(step for step in steps if not step.lstrip("-").isdigit())
        is_map = len(found) == 1 and any(path.endswith(".KEY") for path in paths[found[0]])
        if (
            len(found) == 1
            and found[0] in deep
            and (not is_path or is_map or matching(nested, keys))
        ):
            return schema.names[found[0]], steps[1:] if is_path else []
    index = choose_column(name, schema.names, with_prose, wanted, tally, nested)
    if index not in with_prose:
        raise UserError(
            f"{name}: the column {schema.names[index]!r} holds {schema.types[index]}, not text. "
            f"Pick {' or '.join(map(repr, paths[index] * (index in deep))) or 'another'} with "
            "--text_column."
        )
    return schema.names[index], []


def _text_paths(kind: "pa.DataType", path: str) -> Iterator[str]:
    """Bytes count, since they may be the text."""
    import pyarrow as pa

    if pa.types.is_struct(kind):
        for field in kind:
            yield from _text_paths(field.type, f"{path}.{field.name}")
    elif pa.types.is_map(kind):
        yield from _text_paths(kind.item_type, f"{path}.KEY")
    elif inner := getattr(kind, "value_type", None) or getattr(kind, "storage_type", None):
        yield from _text_paths(inner, path)
    elif kind in (pa.string(), pa.large_string(), pa.string_view()) or _is_binary(kind):
        yield path


def _is_binary(kind: "pa.DataType") -> bool:
    import pyarrow as pa

    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())
