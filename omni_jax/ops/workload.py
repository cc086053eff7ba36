"""What a job asks of the ops."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """Counted over all devices. Kernels are checked and timed on one device's share of it."""

    rows: int = 0  # in one pass over whole rows; 0 if the job only generates
    tokens: int = 0  # in each of these rows
    gradients: bool = False
    adapter_rank: int | None = None
    slots: int = 0  # replies decoded at once; 0 if the job does not generate
    prefill_chunk: int = 0  # prompt tokens in one pass
