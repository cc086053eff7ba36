"""Media behind http and https addresses, fetched once into the cache."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from omni_jax.cache import cache_draft, cache_folder
from omni_jax.errors import UserError

MAX_DOWNLOAD_BYTES = 2**30
_TIMEOUT_SECONDS = 30
_BLOCK_BYTES = 2**20


def download(url: str) -> Path:
    target = cache_folder("media") / hashlib.sha256(url.encode(errors="replace")).hexdigest()
    if target.exists():
        return target
    try:
        request = urllib.request.Request(url, headers={"User-Agent": "omni-jax"})
        with (
            urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response,
            cache_draft(target) as draft,
            draft.open("wb") as file,
        ):
            stated = int(response.headers.get("Content-Length", 0))
            while max(stated, file.tell()) <= MAX_DOWNLOAD_BYTES and (block := response.read(_BLOCK_BYTES)):
                file.write(block)
            if max(stated, file.tell()) > MAX_DOWNLOAD_BYTES:
                raise ValueError(f"it is over the limit of {MAX_DOWNLOAD_BYTES:,} bytes")
            if file.tell() < stated:
                raise ValueError(f"only {file.tell():,} of its {stated:,} bytes came")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(f"cannot fetch {url:.200}: {error}") from None
    return target
