"""The log-probability of every token of every chat."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jax.sharding import Mesh

from omni_jax.api.datasets import DataSettings, read_dataset
from omni_jax.api.session import USUAL_ROW, ModelSettings, open_session
from omni_jax.config import Json
from omni_jax.data.dataset import Dataset
from omni_jax.data.loader import Loader
from omni_jax.errors import UserError
from omni_jax.ops.workload import Workload
from omni_jax.sharding import DATA
from omni_jax.train.scoring import score_examples
from omni_jax.weights.source import Source

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(DataSettings, ModelSettings):
    output: str | None = None
    """A JSONL file. By default standard output."""

    def workload(self, source: Source) -> Workload:
        return Workload(self.batch_size, self.seq_len or USUAL_ROW, adapter_rank=source.lora.rank)


def _useful_rows(settings: ScoreSettings, dataset: Dataset, mesh: Mesh) -> int:
    """An empty row costs as much as a full one. Where long chats lengthen the rows, a step keeps its usual tokens."""
    rows = min(settings.batch_size, len(dataset))
    if settings.seq_len is None:
        longest = int(dataset.footprints[:, 0].max())
        rows = min(rows, max(mesh.shape[DATA], settings.batch_size * USUAL_ROW // longest))
    return rows


def score(settings: ScoreSettings) -> Iterator[Json]:
    """Score chats, in input order: id, token_ids, logprobs and loss_mask."""
    with open_session(settings) as session:
        dataset = read_dataset(settings, session.processor, need_targets=False)
        planner = replace(settings, batch_size=_useful_rows(settings, dataset, session.mesh)).planner(dataset)
        model = session.source.load(session.execution)
    with Loader(planner, session.config, session.mesh) as loader:
        for step in loader:
            for message in step.broken:
                if not settings.skip_bad_rows:
                    raise UserError(f"{message}\nFix it, or leave it out with --skip_bad_rows true.")
                log.warning("Skipped %s", message)
            with session.active():
                results = list(score_examples(model, step, every_token=True))
            for scored in results:
                yield {
                    "id": scored.example.id,
                    "token_ids": scored.example.token_ids.tolist(),
                    "logprobs": [None, *scored.logprobs[1:].tolist()],
                    "loss_mask": scored.example.loss_mask.astype(int).tolist(),
                }
