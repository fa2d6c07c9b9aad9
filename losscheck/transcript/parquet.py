"""The rows of a Parquet file, streamed."""

from collections.abc import Iterator
from pathlib import Path

from losscheck.errors import UsageError
from losscheck.transcript.records import FileRecord

_MAGIC = b"PAR1\x15"  # with the first byte of a page's header, which no text has
_ROWS_AT_ONCE = 32
_BUFFER_BYTES = 2**20  # without a buffer, pyarrow reads each column of a row group whole


def is_parquet(path: str | Path) -> bool:
    if Path(path).suffix.lower() == ".parquet":
        return True
    try:
        if not Path(path).is_file():  # a pipe can be read only once
            return False
        with open(path, "rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:  # the reader of text names the cause
        return False


def read_parquet(path: str | Path) -> Iterator[FileRecord]:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError as error:
        raise UsageError(
            f"{path} is Parquet, which needs pyarrow: pip install 'losscheck[parquet]'"
        ) from error
    try:
        with ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            batches = file.iter_batches(_ROWS_AT_ONCE, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield FileRecord(Path(path), number, row, unit="row")
    except (OSError, pyarrow.ArrowException) as error:
        raise UsageError(f"cannot read {path} as Parquet: {error}") from error
