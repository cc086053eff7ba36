"""From the ways that rows name media to where the bytes are."""

import base64
import functools
import os
import re
import urllib.parse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omni_jax.errors import UserError
from omni_jax.inputs.archive import Member, members
from omni_jax.inputs.download import download
from omni_jax.inputs.source import Source

_CLIP_NAME = re.compile(r"(.+?)(_\d+\.\d+_\d+\.\d+)?\.mp4")


@dataclass(frozen=True)
class MediaFinder:
    folder: Path  # where relative paths start
    fetch_urls: bool = False

    def source(self, value: Any) -> Source:
        """`value` is bytes, a path or a URL, or an object that holds one."""
        if isinstance(value, dict):
            if isinstance(encoded := value.get("bytes") or value.get("data"), str) and not encoded.startswith("data:"):
                return _from_base64(encoded)
            value = encoded or value.get("url") or value.get("path") or value
        if isinstance(value, bytes | Member):
            return value
        if isinstance(value, Path):
            return self.folder / value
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

    def _local(self, name: str) -> Source:
        path = self.folder / os.path.expanduser(name)  # noqa: PTH111 (Path's own raises on a file named ~draft.png)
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
        return sorted(self.folder.glob("media/*.tar"))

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
