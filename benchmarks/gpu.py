"""Time omni_jax on one GPU, in bfloat16, beside mamba_ssm, torch and transformers. PEER_PYTHON names their Python."""

from benchmarks.accelerator.command import main
from benchmarks.accelerator.sweep import in_turn, settings

_PRODUCTS = "grouped_matmul.mosaic_gpu:TILINGS"
_TILES = {"columns": 256, "stages": 3}, {"columns": 128, "stages": 5}, {"stages": 3}
SWEEP = in_turn(
    [
        settings("experts", f"{_PRODUCTS}:rows_by_rows", *_TILES),
        settings("experts", f"{_PRODUCTS}:rows_by_weight", *_TILES),
        settings("scan", "ssd.hopper.states:DEPTH", 6, 2),
        settings("scan", "ssd.hopper.outputs:DEPTH", 2),  # a deeper ring does not fit shared memory
        settings("attention", "attention.hopper:HOPPER_TILING", {"num_stages": 3}, {"block_kv": 64}),
        settings("attention", "attention.hopper_backward:TILINGS:queries", (64, 4)),
        settings("attention", "attention.hopper_backward:TILINGS:keys", (64, 2)),
        settings("decode", f"{_PRODUCTS}:decoding", {"depth": 128, "stages": 4}, {"columns": 128, "stages": 5}),
    ]
)
# Last, since a ring of one slot is the likeliest to hang. Three slots do not fit.
SWEEP += settings("scan", "ssd.hopper.gradients:DEPTH", 1)

if __name__ == "__main__":
    main("gpu", SWEEP, __doc__)
