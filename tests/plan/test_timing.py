"""The estimate of a program that is small enough to time by hand."""

import pytest

from omni_jax.hardware import CHIPS
from omni_jax.plan.program import read_program
from omni_jax.plan.timing import COLLECTIVES, WAITS, time_program

PROGRAM = """
%product (a: bf16[8192,4096], b: bf16[4096,2048]) -> bf16[8192,2048] {
  %a = bf16[8192,4096]{1,0} parameter(0)
  %b = bf16[4096,2048]{1,0} parameter(1)
  ROOT %dot = bf16[8192,2048]{1,0} dot(%a, %b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
%half (a: bf16[8192,4096]) -> f32[4096,4096] {
  %a = bf16[8192,4096]{1,0} parameter(0)
  %slice = bf16[4096,4096]{1,0} slice(%a), slice={[0:4096], [0:4096]}
  ROOT %wide = f32[4096,4096]{1,0} convert(%slice)
}
%gather (a: bf16[8192,4096]) -> bf16[65536,4096] {
  %a = bf16[8192,4096]{1,0} parameter(0)
  ROOT %all = bf16[65536,4096]{1,0} all-gather(%a), replica_groups={{GROUP}}, dimensions={0}
}
%body (p: (s32[], bf16[8192,4096])) -> (s32[], bf16[8192,4096]) {
  %p = (s32[], bf16[8192,4096]{1,0}) parameter(0)
  %part = f32[4096,4096]{1,0} fusion(%p#1), kind=kLoop, calls=%half
}
ENTRY %main (x: bf16[8192,4096], w: bf16[4096,2048], e: bf16[4,2048,4096]) -> bf16[8192,2048] {
  %x = bf16[8192,4096]{1,0} parameter(0)
  %w = bf16[4096,2048]{1,0} parameter(1)
  %e = bf16[4,2048,4096]{2,1,0} parameter(2)
  %start = ((bf16[8192,4096]{1,0}), bf16[65536,4096]{1,0}) async-start(%x), calls=%gather
  %y = bf16[8192,2048]{1,0} fusion(%x, %w), kind=kCustom, calls=%product
  %done = bf16[65536,4096]{1,0} async-done(%start)
  %routed = bf16[8192,2048]{1,0} custom-call(%x, %e), custom_call_target="mosaic_gpu_v2", metadata={op_name="expert_rows=6000/k"}
  %forward = bf16[64,2,128]{2,1,0} custom-call(%w), custom_call_target="mosaic_gpu_v2", metadata={op_name="attention_flops=350000000000/k"}
  %backward = (bf16[64,2,128], bf16[64,2,128]) custom-call(%w), custom_call_target="mosaic_gpu_v2", metadata={op_name="transpose(f)/attention_flops=350000000000/k"}
  %fixed = (s32[], bf16[8192,4096]{1,0}) while(%x), condition=%c, body=%body, backend_config={"known_trip_count":{"n":"3"}}
  %noted = (s32[], bf16[8192,4096]{1,0}) while(%x), condition=%c, body=%body, metadata={op_name="turns=5/while"}
  %unused = (s32[], bf16[8192,4096]{1,0}) while(%x), condition=%c, body=%body, metadata={op_name="turns=0/while"}
}
"""  # noqa: E501
DENSE_SECONDS, GATHERED_BYTES = 2 * 8192 * 4096 * 2048 / 650e12, 65536 * 4096 * 2


def timing(group, chip="h100"):
    program = read_program(PROGRAM.replace("GROUP", ",".join(map(str, group))))
    return time_program(program, {"data": 64, "tensor": 1, "context": 1}, CHIPS[chip])


def test_each_part_takes_its_stated_rate_and_a_product_hides_part_of_a_collective():
    result, overhead = timing(range(8)), (3 + 5) * 4096 * 4096 * (2 + 4)
    assert (result.host_waits, result.overhead_bytes) == (6 + 1, overhead)
    assert result.seconds == pytest.approx(
        {
            "dense matmuls": DENSE_SECONDS,
            "routed matmuls": 2 * 6000 * 2048 * 4096 / 550e12,
            "attention": (2 + 4) * 1e-3,
            "other launches": overhead / 2.7e12,
            COLLECTIVES: GATHERED_BYTES * 7 / 8 / 330e9 - DENSE_SECONDS,
            WAITS: 7 * 35e-6,
        }
    )


def test_a_collective_between_nodes_takes_the_networks_rate():
    within, between = (timing(group).seconds[COLLECTIVES] + DENSE_SECONDS for group in (range(8), range(0, 64, 8)))
    assert between / within == pytest.approx(450 / 50)


def test_another_chip_scales_by_its_peaks():
    assert timing(range(8), "a100").seconds["dense matmuls"] == pytest.approx(DENSE_SECONDS * 989 / 312)
