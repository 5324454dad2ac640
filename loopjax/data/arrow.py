"""Streams some columns of a Parquet or Arrow file through pyarrow, as plain Python values."""

from collections.abc import Callable, Iterator, Mapping
from json import JSONDecodeError
from typing import Any, Protocol, runtime_checkable

from loopjax.data.formats import Choose, Record, column_index
from loopjax.data.json_objects import DECODER
from loopjax.data.messages import is_missing
from loopjax.data.sources import Source
from loopjax.errors import UserError, import_for
from loopjax.storage.paths import in_bucket

_ROWS = 256


@runtime_checkable
class HasList(Protocol):
    """An array or a scalar of NumPy, JAX, PyTorch or pandas."""

    def tolist(self) -> Any: ...


def arrow_rows(source: Source, choose: Choose) -> Iterator[Record]:
    """Arrow is the stream that `datasets` writes, or Arrow's file format."""
    path, kind, caller = source.path, source.kind, source.caller
    pyarrow = import_for(f"Reading {path}", "pyarrow", "pyarrow")
    parquet = import_for(f"Reading {path}", "pyarrow.parquet", "pyarrow")
    # Arrow is mapped, since one batch can be the whole file.
    open_local = pyarrow.memory_map if kind == "arrow" else pyarrow.OSFile
    try:
        with path.open("rb") if in_bucket(path) else open_local(str(path)) as file:
            if kind == "parquet":
                # These settings stream a row group, which can be the whole file.
                reader = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                names = reader.schema_arrow.names
            else:
                is_stream = file.read(6) != b"ARROW1"
                file.seek(0)
                reader = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file)
                names = reader.schema.names
            fields = [names[column_index(str(path), names, x, caller)] for x in choose(names)]
            if kind == "parquet":
                batches = reader.iter_batches(_ROWS, columns=fields, use_threads=False)
            elif is_stream:
                batches = reader
            else:
                batches = map(reader.get_batch, range(reader.num_record_batches))
            for batch in batches:
                columns = (_cells(pyarrow, batch.column(field)) for field in fields)
                for row in zip(*columns, strict=True):
                    yield dict(zip(fields, row, strict=True))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, JSONDecodeError) as error:
        raise UserError(f"{path} is cut short, damaged or not {kind.title()}: {error}") from None


def plain(value: Any) -> Any:
    """As a value of JSON: with lists for arrays, text for bytes that are UTF-8, None for NaN."""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:  # Whoever wants text refuses it, and names the row.
            return value
    if value is None or type(value) in (str, int, float, bool):
        return None if is_missing(value) else value
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return plain(value.tolist()) if isinstance(value, HasList) else value


def _cells(pyarrow: Any, column: Any) -> Iterator[Any]:
    # Decoded row by row instead, so that an error can name the row.
    as_bytes = {pyarrow.string(): pyarrow.binary(), pyarrow.large_string(): pyarrow.large_binary()}
    if pyarrow.types.is_string(column.type) or pyarrow.types.is_large_string(column.type):
        column = column.view(as_bytes[column.type])
    column.validate(full=True)  # Arrow trusts a file's offsets, and would crash on bad ones.
    convert = _converter(pyarrow.types, column.type)
    for start in range(0, len(column), _ROWS):
        yield from map(convert, column.slice(start, _ROWS).to_pylist())


def _converter(types: Any, kind: Any) -> Callable[[Any], Any]:
    """pyarrow gives a map as pairs, and as text the JSON in which `datasets` keeps mixed rows."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: text and DECODER.decode(text)
    if types.is_struct(kind):
        parts = {field.name: _converter(types, field.type) for field in kind}
        return lambda struct: struct and {key: parts[key](x) for key, x in struct.items()}
    if types.is_map(kind):
        item = _converter(types, kind.item_type)
        return lambda pairs: None if pairs is None else {key: item(x) for key, x in pairs}
    if types.is_list(kind) or types.is_large_list(kind):
        item = _converter(types, kind.value_type)
        return lambda items: items and [item(x) for x in items]
    return plain
