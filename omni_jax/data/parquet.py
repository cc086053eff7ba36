"""Parquet files. One row costs a whole row group there, so each is unpacked once to Arrow and mapped from the cache."""

import bisect
import functools
import hashlib
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from omni_jax.cache import cache_draft, cache_folder, file_stamp
from omni_jax.config import Json
from omni_jax.data.containers import Container, Place, parse_row
from omni_jax.errors import UserError

_BATCH_ROWS = 64  # rows may hold whole videos


class Parquet(Container):
    def scan(self) -> Iterator[Place]:
        return map(Place, range(1, self._table.starts[-1] + 1))

    def read(self, place: Place) -> Any:
        batches, starts, features = self._table
        at = bisect.bisect_left(starts, place.number) - 1
        try:
            (row,) = batches[at].slice(place.number - 1 - starts[at], 1).to_pylist(maps_as_pydicts="lossy")
        except (ValueError, OverflowError) as error:
            raise UserError(f"it holds a value that Python cannot represent: {error}") from None
        return {column: _decoded(value, features.get(column)) for column, value in row.items()}

    @functools.cached_property
    def _table(self) -> "_Table":
        import pyarrow as pa
        import pyarrow.parquet as pq

        key = hashlib.sha256(repr((self.path, file_stamp(self.path))).encode()).hexdigest()
        unpacked = cache_folder("tables") / f"{key}.arrow"
        try:
            with pq.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
                if not (batches := _mapped(unpacked)) or sum(map(len, batches)) != file.metadata.num_rows:
                    _unpack(file, unpacked)
                    batches = _mapped(unpacked)
                features = _features(file.schema_arrow.metadata or {})
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"Cannot unpack {self.path} into {unpacked.parent}: {error}") from None
        return _Table(batches, [0, *itertools.accumulate(map(len, batches))], features)


class _Table(NamedTuple):
    batches: list[Any]  # mapped from the cache
    starts: list[int]  # how many rows come before each batch
    features: Json  # what Hugging Face's `datasets` says of each column


def _unpack(file: Any, target: Path) -> None:
    import pyarrow as pa

    with (
        cache_draft(target) as draft,
        pa.OSFile(str(draft), "wb") as sink,
        pa.ipc.new_stream(sink, schema := pa.schema(map(_in_microseconds, file.schema_arrow))) as writer,
    ):
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                writer.write_batch(batch.cast(schema, safe=False))


def _mapped(unpacked: Path) -> list[Any]:
    """Nothing, if the file is missing or damaged."""
    import pyarrow as pa

    try:
        with pa.memory_map(str(unpacked)) as mapped:
            return list(pa.ipc.open_stream(mapped))
    except (pa.ArrowException, OSError):
        return []


def _features(metadata: dict[bytes, bytes]) -> Json:
    try:
        return dict(json.loads(metadata[b"huggingface"])["info"]["features"])
    except (KeyError, TypeError, ValueError):
        return {}


def _in_microseconds(field: Any) -> Any:
    """pandas writes nanoseconds, which Python's times cannot hold."""
    import pyarrow as pa

    if pa.types.is_timestamp(field.type):
        return field.with_type(pa.timestamp("us", field.type.tz))
    return field.with_type(pa.duration("us")) if pa.types.is_duration(field.type) else field


def _decoded(value: Any, feature: Any) -> Any:
    """With classes by their names, and without the nulls by which Arrow gives each object the keys of all others."""
    feature = feature[0] if isinstance(feature, list) and feature else feature
    feature = feature if isinstance(feature, dict) else {}
    while isinstance(feature.get("_type"), str) and isinstance(feature.get("feature"), dict):  # a list of them
        feature = feature["feature"]
    if isinstance(value, dict):
        return {key: _decoded(entry, feature.get(key)) for key, entry in value.items() if entry is not None}
    if isinstance(value, list):
        return [_decoded(entry, feature) for entry in value]
    if isinstance(value, float) and math.isnan(value):  # pandas' empty cell
        return None
    if feature.get("_type") == "Json" and isinstance(value, str):
        return parse_row(value.encode())
    if feature.get("_type") == "ClassLabel" and isinstance(value, int) and (names := feature.get("names")):
        if value >= len(names):
            raise UserError(f"it has the class {value}, and only {len(names)} classes are named")
        return names[value] if value >= 0 else None  # -1 stands for no label
    return value
