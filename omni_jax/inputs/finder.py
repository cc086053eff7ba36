"""From the ways that rows name media to where the bytes are."""

import base64
import functools
import os
import re
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_jax.errors import UserError
from omni_jax.inputs.archive import Member, members
from omni_jax.inputs.download import download
from omni_jax.inputs.source import Source

_CLIP_NAME = re.compile(r"(.+?)(_\d+\.\d+_\d+\.\d+)?\.mp4")
SOURCE_KEYS = ("bytes", "data", "url", "path")  # of an object that stands for a media item


def hub_snapshot(path: Path) -> Path | None:
    """The folder of a dataset's files in the Hub's cache, if `path` lies in one."""
    for folder in (path, *path.parents):
        if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("datasets--"):
            return folder
    return None


@functools.cache
def _real_folders(folder: Path) -> tuple[str, ...]:
    """The Hub's cache links a snapshot's files to its dataset's blobs, and those to blobs that all datasets share."""
    snapshot = hub_snapshot(folder)
    blobs = [snapshot.parents[1] / "blobs", snapshot.parents[2] / "blobs"] if snapshot else []
    return tuple(os.path.realpath(place) for place in (folder, *blobs))


def lies_within(path: Path, folders: Sequence[Path]) -> bool:
    """By its name, and also once its links are followed."""
    named, real = Path(os.path.normpath(path)), Path(os.path.realpath(path))
    return any(named.is_relative_to(os.path.normpath(folder)) for folder in folders) and any(
        real.is_relative_to(place) for folder in folders for place in _real_folders(folder)
    )


@dataclass(frozen=True)
class MediaFinder:
    folder: Path  # where relative paths start
    fetch_urls: bool = False
    confined_to: tuple[Path, ...] = ()  # the only folders that downloaded rows may reach; empty for the user's own

    def source(self, value: Any) -> Source:
        """`value` is bytes, a path or a URL, or an object that holds one."""
        if isinstance(value, dict):
            if isinstance(encoded := value.get("bytes") or value.get("data"), str) and not encoded.startswith("data:"):
                return _from_base64(encoded)
            value = encoded or value.get("url") or value.get("path") or value
        if isinstance(value, bytes | Member):
            return value
        if isinstance(value, Path):
            return self._allowed(self.folder / value, str(value))
        if not isinstance(value, str) or not value or "\0" in value:
            raise UserError(f"media must be a path, a URL or bytes, not {value!r:.60}")
        if value.startswith("data:"):
            header, _, payload = value.partition(",")
            data = urllib.parse.unquote_to_bytes(payload)
            return _from_base64(data) if header.endswith(";base64") else data
        scheme, is_url, rest = value.partition("://")
        if not is_url:
            return self._local(value)
        if scheme.lower() == "file":
            return self._local(urllib.parse.unquote(re.sub("^localhost/", "/", rest)))
        if scheme.lower() not in ("http", "https"):
            raise UserError(f"{value:.200} is not a local file, nor a data, http or https URL")
        if not self.fetch_urls:
            raise UserError(f"{value:.200} is remote; --fetch_urls true allows fetching it")
        return download(value)

    def has(self, name: str) -> bool:
        """Whether `name` is a local file that the row could use."""
        try:
            found = self._local(name)
            return isinstance(found, Member) or found.is_file()
        except (UserError, OSError, ValueError):
            return False

    def _allowed(self, path: Path, name: str) -> Path:
        if self.confined_to and not lies_within(path, self.confined_to):
            raise UserError(f"{name:.200} leads outside the downloaded dataset's folder and --media_dir")
        return path

    def _local(self, name: str) -> Path | Member:
        if "\0" in name:
            raise UserError(f"{name!r:.60} cannot be a file's name")
        path = self.folder / os.path.expanduser(name)  # noqa: PTH111 (Path's own raises on a file named ~draft.png)
        self._allowed(path, name)
        if not self._archives or path.exists():
            return path
        found = self._archived.get(path.name, [])
        found = [member for member in found if member.name == name] or found
        if len(found) > 1:
            raise UserError(f"{name} could be {found[0]} or {found[1]}")
        return found[0] if found else path

    @functools.cached_property
    def _archives(self) -> list[Path]:
        """NVIDIA's VLM datasets keep their media in tars beside the rows."""
        return [self._allowed(path, str(path)) for path in sorted(self.folder.glob("media/*.tar"))]

    @functools.cached_property
    def _archived(self) -> dict[str, list[Member]]:
        by_name: dict[str, list[Member]] = {}
        for archive in self._archives:
            for member in members(archive):
                by_name.setdefault(member.name.rpartition("/")[2], []).append(member)
        return by_name

    @functools.cached_property
    def clips(self) -> dict[str, list[Path]]:
        """The files videos/ID_START_END.mp4, by ID."""
        by_id: dict[str, list[Path]] = {}
        for path in sorted(self.folder.glob("videos/*.mp4")):
            by_id.setdefault(_CLIP_NAME.sub(r"\1", path.name), []).append(path.relative_to(self.folder))
        return by_id


def _from_base64(text: str | bytes) -> bytes:
    try:
        return base64.b64decode(text)
    except ValueError as error:
        raise UserError(f"inline media are not valid base64: {error}") from None
