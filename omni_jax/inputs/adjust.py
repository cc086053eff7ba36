"""Fit one example's media to a row: shrink its images together, then thin its videos."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from omni_jax.config import VisionConfig
from omni_jax.inputs.example import Clip, Still
from omni_jax.inputs.image import shrink_grid
from omni_jax.inputs.video import Video

type Attachment = Still | Video | tuple[Clip, ...]

_SHARE_HALVINGS = 12


def adjust(
    media: Sequence[Attachment], fits: Callable[[Sequence[Attachment]], bool], config: VisionConfig
) -> Sequence[Attachment]:
    """Media that are too large, at the largest size that fits; or at their smallest, if none does."""

    def shrink_images(media: Sequence[Attachment], share: float) -> list[Attachment]:
        return [
            replace(item, grid=shrink_grid(item.grid, max(config.min_patches, int(share * item.grid.patches))))
            if isinstance(item, Still)
            else item
            for item in media
        ]

    def thin_videos(media: Sequence[Attachment], share: float) -> list[Attachment]:
        size = config.tubelet_frames
        return [
            item.thinned(size * max(1, int(share * -(-len(item.frames) // size)))) if isinstance(item, Video) else item
            for item in media
        ]

    for reduce in (shrink_images, thin_videos):
        if fits(smallest := reduce(media, 0.0)):
            low, high = 0.0, 1.0
            for _ in range(_SHARE_HALVINGS):
                middle = (low + high) / 2
                low, high = (middle, high) if fits(reduce(media, middle)) else (low, middle)
            return reduce(media, low)
        media = smallest
    return media
