"""The rates behind every estimate of time. They are assumed for an H100; none has been measured by this project."""

from typing import NamedTuple, Self

from omni_jax.hardware import CHIPS, Chip

HOST_WAIT = 35e-6  # seconds, each time that the host must read a loop's condition
LAUNCH_LATENCY, COLLECTIVE_LATENCY = 2e-6, 10e-6  # the least that either takes
_NETWORK_PEAK = 50e9  # a 400 Gb/s card for each GPU


class Rates(NamedTuple):
    dense: float  # FLOP/s
    grouped: float
    attention: float
    float32: float
    memory: float  # bytes a second
    scan: float  # its kernels are bound by more than memory
    link: float
    network: float

    @classmethod
    def of(cls, chip: Chip) -> Self:
        """Another chip reaches the same shares of its own peaks."""
        h100 = CHIPS["h100"]
        arithmetic, memory = chip.peak_flops / h100.peak_flops, chip.memory_rate / h100.memory_rate
        return cls(
            dense=650e12 * arithmetic,
            grouped=550e12 * arithmetic,
            attention=350e12 * arithmetic,
            float32=650e12 * chip.float32_flops / h100.peak_flops,
            memory=2.7e12 * memory,
            scan=1.1e12 * memory,
            link=330e9 * chip.link_rate / h100.link_rate,
            network=330e9 * min(_NETWORK_PEAK, chip.link_rate) / h100.link_rate,
        )
