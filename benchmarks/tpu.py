"""Time omni_jax's kernels on one TPU chip, in bfloat16, beside its XLA forms."""

from benchmarks.accelerator.command import main
from benchmarks.accelerator.sweep import in_turn, settings

_PRODUCTS = "grouped_matmul.mosaic_tpu:TILINGS"
_TILES = [{"tile_m": rows, "bucket_base": rows} for rows in (256, 512, 128)]
SWEEP = in_turn(
    [
        settings("experts", f"{_PRODUCTS}:rows_by_rows", *_TILES),
        settings("experts", f"{_PRODUCTS}:rows_by_weight", *_TILES),
        settings("attention", "attention.splash:SPLASH_BLOCK", 512, 2048),
    ]
)

if __name__ == "__main__":
    main("tpu", SWEEP, __doc__)
