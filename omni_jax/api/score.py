"""The log-probability of every token of every chat."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from jax.sharding import Mesh

from omni_jax.api.datasets import DataSettings, read_dataset
from omni_jax.api.results import RowJob, RowResult, skip_or_refuse, write_rows
from omni_jax.api.session import USUAL_ROW, ModelSettings, open_session
from omni_jax.config import Json
from omni_jax.data.dataset import Dataset
from omni_jax.data.loader import Loader
from omni_jax.data.plans import Planner, Position
from omni_jax.ops.workload import Workload
from omni_jax.sharding import DATA
from omni_jax.train.scoring import Scored, score_examples
from omni_jax.weights.source import Source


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


def _first_position_after(planner: Planner, done: Collection[int]) -> Position:
    position = Position()
    for plan in planner.plans():
        if not all(index in done for row in plan.rows for index in row):
            break
        position = plan.next_position
    return position


def _as_json(scored: Scored) -> Json:
    return {
        "id": scored.example.id,
        "token_ids": scored.example.token_ids.tolist(),
        "logprobs": [None, *scored.logprobs[1:].tolist()],
        "loss_mask": scored.example.loss_mask.astype(int).tolist(),
    }


def _job(settings: ScoreSettings) -> RowJob:
    with open_session(settings) as session:
        dataset = read_dataset(settings, session.processor, need_targets=False)
        planner = replace(settings, batch_size=_useful_rows(settings, dataset, session.mesh)).planner(dataset)

    def results(done: Collection[int]) -> Iterator[RowResult]:
        with session.active():
            model = session.source.load(session.execution)
        with Loader(planner, session.config, session.mesh, _first_position_after(planner, done)) as loader:
            for step in loader:
                with session.active():
                    whole = iter(list(score_examples(model, step, every_token=True)))
                broken = iter(step.broken)
                for row, indices in enumerate(step.plan.rows):
                    for place, index in enumerate(indices):
                        if (row, place) in step.broken_seats:
                            skip_or_refuse(settings, next(broken))
                            lines = []
                        else:
                            lines = [_as_json(next(whole))]
                        if index not in done:
                            yield index, lines

    return RowJob(session, dataset, results)


def score(settings: ScoreSettings) -> Iterator[Json]:
    """Score chats, in input order: id, token_ids, logprobs and loss_mask."""
    yield from _job(settings).in_order()


def write_scores(settings: ScoreSettings) -> None:
    """To `settings.output`. The same call again goes on from the rows that an interrupted one finished."""
    write_rows(settings, settings.output, lambda: _job(settings))
