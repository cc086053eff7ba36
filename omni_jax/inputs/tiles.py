"""Static tiles, as Nano V2 VL takes images: equal squares cut from a resized picture, then a thumbnail."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from einops import rearrange
from jaxtyping import Float

from omni_jax.batch import MERGE
from omni_jax.config import VisionConfig
from omni_jax.inputs.example import Grid, Still, Tile
from omni_jax.inputs.image import read_image
from omni_jax.inputs.pixels import to_patches
from omni_jax.inputs.source import Source


@dataclass(frozen=True)
class TiledImage:
    source: Source
    height: int
    width: int
    most_tiles: int  # not counting the thumbnail

    def layout(self, side: int) -> tuple[int, int]:
        """The rows and columns of tiles of `side` pixels that are nearest to the picture's shape."""
        counts = range(1, self.most_tiles + 1)
        layouts = [(rows, columns) for columns, rows in itertools.product(counts, counts) if rows * columns in counts]
        best, best_gap = (1, 1), np.inf
        for rows, columns in sorted(layouts, key=lambda layout: layout[0] * layout[1]):
            gap = abs(self.width / self.height - columns / rows)
            fills_half = self.width * self.height > 0.5 * side**2 * rows * columns
            if gap < best_gap or (gap == best_gap and fills_half):
                best, best_gap = (rows, columns), gap
        return best

    def tiles(self, config: VisionConfig) -> list[Still]:
        assert config.tiling
        side = config.tiling.side
        rows, columns = self.layout(side * config.patch_size)
        tiles = [Tile(rows, columns, place) for place in range(rows * columns)]
        if config.tiling.thumbnail and len(tiles) > 1:
            tiles.append(Tile())
        return [Still(self.source, Grid(side, side), config.prefix_tokens, tile) for tile in tiles]


def read_stills(stills: Sequence[Still], config: VisionConfig) -> list[Float[np.ndarray, "patches values"]]:
    """The patches of stills that share a source and a grid. The picture is resized once for each layout of tiles."""
    picture, grid = read_image(stills[0].source), stills[0].grid
    resized = {
        (rows, columns): rearrange(
            to_patches(picture, Grid(rows * grid.rows, columns * grid.columns), config),
            "(rows down columns band) values -> (rows columns) (down band) values",
            rows=rows,
            down=grid.rows // MERGE,
            columns=columns,
        )
        for rows, columns in {still.tile[:2] for still in stills}
    }
    return [resized[still.tile[:2]][still.tile.place] for still in stills]
