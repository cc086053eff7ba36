"""Short messages between the hosts of a job. They pass through JAX's coordinator, so no device waits for them."""

import itertools
import json
from collections.abc import Callable
from typing import Any

import jax
from jax._src import distributed

from omni_jax.errors import UserError

_PATIENCE_MS = 24 * 3600 * 1000  # a host may be compiling; one that dies is found by its missing heartbeat
_rounds = itertools.count()


def gather_news(news: Any) -> list[Any]:
    """The news of every host that has any, as JSON holds it, in the hosts' order.

    All hosts must make the same calls in the same order, so only the thread that runs the steps may call this.
    """
    if jax.process_count() == 1:
        return [news] if news else []
    if (coordinator := distributed.global_state.client) is None:
        raise UserError("A job on several hosts needs --hosts.detect true, or --hosts.coordinator.")
    folder = f"omni_jax/news/{next(_rounds)}/"
    if news:
        coordinator.key_value_set(f"{folder}{jax.process_index():06}", json.dumps(news))
    coordinator.wait_at_barrier("omni_jax/news", _PATIENCE_MS)
    return [json.loads(text) for _, text in sorted(coordinator.key_value_dir_get(folder))]


def on_first_host(work: Callable[[], Any]) -> Any:
    """Only the first host does `work`. All wait for it, and get its result as JSON holds it, or its error."""
    if jax.process_count() == 1:
        return work()
    news = None
    if jax.process_index() == 0:
        try:
            news = {"result": work()}
        except (UserError, OSError) as error:
            news = {"error": str(error)}
    (news,) = gather_news(news)
    if "error" in news:
        raise UserError(news["error"])
    return news["result"]
