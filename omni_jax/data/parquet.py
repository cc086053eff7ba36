"""Parquet files. One row costs a whole row group there, so each is unpacked once to Arrow and mapped from the cache."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

from omni_jax.cache import cache_draft, cache_folder, file_stamp
from omni_jax.data.containers import Container, Place
from omni_jax.errors import UserError

_BATCH_ROWS = 64  # rows may hold whole videos


class Parquet(Container):
    def scan(self) -> Iterator[Place]:
        _, starts = self._batches
        return map(Place, range(1, starts[-1] + 1))

    def read(self, place: Place) -> Any:
        batches, starts = self._batches
        at = bisect.bisect_left(starts, place.number) - 1
        try:
            (row,) = batches[at].slice(place.number - 1 - starts[at], 1).to_pylist(maps_as_pydicts="lossy")
        except (ValueError, OverflowError) as error:
            raise UserError(f"it holds a value that Python cannot represent: {error}") from None
        return {column: _without_filler(value) for column, value in row.items()}

    @functools.cached_property
    def _batches(self) -> tuple[list[Any], list[int]]:
        """The mapped record batches, and how many rows come before each."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        key = hashlib.sha256(repr((self.path, file_stamp(self.path))).encode()).hexdigest()
        unpacked = cache_folder("tables") / f"{key}.arrow"
        if not unpacked.exists():
            try:
                with (
                    pq.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file,
                    cache_draft(unpacked) as draft,
                    pa.OSFile(str(draft), "wb") as sink,
                    pa.ipc.new_stream(sink, schema := pa.schema(map(_in_microseconds, file.schema_arrow))) as writer,
                ):
                    for group in range(file.num_row_groups):
                        for batch in file.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                            writer.write_batch(batch.cast(schema, safe=False))
            except (pa.ArrowException, OSError) as error:
                raise UserError(f"Cannot unpack {self.path} into {unpacked.parent}: {error}") from None
        with pa.memory_map(str(unpacked)) as mapped:
            batches = list(pa.ipc.open_stream(mapped))
        return batches, [0, *itertools.accumulate(map(len, batches))]


def _in_microseconds(field: Any) -> Any:
    """pandas writes nanoseconds, which Python's times cannot hold."""
    import pyarrow as pa

    if pa.types.is_timestamp(field.type):
        return field.with_type(pa.timestamp("us", field.type.tz))
    return field.with_type(pa.duration("us")) if pa.types.is_duration(field.type) else field


def _without_filler(value: Any) -> Any:
    """Arrow gives each object every key that any other has, as null. A tool's schema would show those."""
    if isinstance(value, dict):
        return {key: _without_filler(entry) for key, entry in value.items() if entry is not None}
    return [_without_filler(entry) for entry in value] if isinstance(value, list) else value
