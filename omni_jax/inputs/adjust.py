"""Fit one example's media to a row: shrink its images together, then thin its videos."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from omni_jax.config import VisionConfig
from omni_jax.inputs.example import Clip, Still
from omni_jax.inputs.image import shrink_grid
from omni_jax.inputs.tiles import TiledImage
from omni_jax.inputs.video import Video

type Attachment = Still | TiledImage | Video | tuple[Clip, ...]

_SHARE_HALVINGS = 12


def adjust(
    media: Sequence[Attachment], fits: Callable[[Sequence[Attachment]], bool], config: VisionConfig
) -> Sequence[Attachment]:
    """Media that are too large, at the largest size that fits; or at their smallest, if none does."""

    def shrink_image(item: Attachment, share: float) -> Attachment:
        if isinstance(item, TiledImage):
            return replace(item, most_tiles=max(1, int(share * item.most_tiles)))
        if isinstance(item, Still):
            return replace(item, grid=shrink_grid(item.grid, max(config.min_patches, int(share * item.grid.patches))))
        return item

    def thin_video(item: Attachment, share: float) -> Attachment:
        size = config.tubelet_frames
        if isinstance(item, Video):
            return item.thinned(size * max(1, int(share * -(-len(item.frames) // size))))
        return item

    for reduce in (shrink_image, thin_video):
        if fits(smallest := [reduce(item, 0.0) for item in media]):
            low, high = 0.0, 1.0
            for _ in range(_SHARE_HALVINGS):
                middle = (low + high) / 2
                low, high = (middle, high) if fits([reduce(item, middle) for item in media]) else (low, middle)
            return [reduce(item, low) for item in media]
        media = smallest
    return media
