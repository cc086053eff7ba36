"""From a chat to an Example, with a checkpoint's own tokenizer and template. No media are decoded here."""

import copy
import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from omni_jax.batch import PATCHES_PER_TOKEN, Bucket
from omni_jax.config import Json, OmniConfig
from omni_jax.errors import UserError
from omni_jax.inputs.adjust import Attachment, adjust
from omni_jax.inputs.audio import audio_clips, same_sound
from omni_jax.inputs.chat import Chat
from omni_jax.inputs.example import Example, Item, Limits, Span, Still, count_tokens, measure, round_up
from omni_jax.inputs.image import image_grid, image_size
from omni_jax.inputs.source import AUDIO, IMAGE, MEDIA_TAGS, Media, source_name
from omni_jax.inputs.template import ChatTemplate
from omni_jax.inputs.tiles import TiledImage
from omni_jax.inputs.tokenizer import Tokenizer, live_pattern
from omni_jax.inputs.video import Video, sample_video

_PICTURE = ("<img>", MEDIA_TAGS[IMAGE], "</img>")
_SOUND = ("<so_start>", MEDIA_TAGS[AUDIO], "<so_end>")
_ANY_TAG = live_pattern(MEDIA_TAGS.values())


class Processor:
    _check_row: Callable[[Json], None] | None = None

    def __init__(
        self, folder: Path, config: OmniConfig, *, thinking: bool | None = None, template: str | None = None
    ) -> None:
        """`thinking` is the template's enable_thinking, for chats that set none. `template` replaces the folder's."""
        self.config = config
        self._defaults = {} if thinking is None else {"enable_thinking": thinking}
        self._tokenizer_file = folder / "tokenizer.json"
        self.tokenizer = Tokenizer(self._tokenizer_file)
        self.template = ChatTemplate(folder, self.tokenizer, template)
        for token in (_PICTURE if config.vision else ()) + (_SOUND if config.audio else ()):
            if token not in self.tokenizer.controls:
                raise UserError(f"{self._tokenizer_file} lacks the token {token}, which this model's media need.")
        self._placeholders = {self.tokenizer.controls.get(MEDIA_TAGS[kind]) for kind in (IMAGE, AUDIO)}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with anything that could change an Example, this package's code included."""
        settings = (self.config, self._defaults, self.template.text, self.template.named_tokens)
        digest = hashlib.sha256(repr(settings).encode())
        for file in (self._tokenizer_file, *sorted(Path(__file__).parent.glob("*.py"))):
            digest.update(file.read_bytes())
        return digest.hexdigest()

    def with_row_check(self, check: Callable[[Json], None]) -> Self:
        """A copy for which a row is also bad if `check` raises UserError. Its repr goes into the fingerprint."""
        checking = copy.copy(self)
        checking._check_row, checking.fingerprint = check, f"{self.fingerprint} {check!r}"
        return checking

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, control tokens included."""
        return self.tokenizer.decode(ids)

    def prepare(self, chat: Chat, limits: Limits, *, generation_prompt: bool = False) -> Example:
        """Tokenise a chat and lay out its media within `limits`. A bad row raises UserError."""
        if self._check_row:
            self._check_row(chat.row)
        chat = replace(chat, chat_template_kwargs=self._defaults | chat.chat_template_kwargs)
        chat = self.template.fitted(chat, generation_prompt)
        pieces = _ANY_TAG.split(self.template.render(chat, generation_prompt))
        texts, ordered = pieces[::2], _in_prompt_order(chat.media, tags=pieces[1::2])
        images = sum(item.kind == IMAGE for item in ordered)
        media: Sequence[Attachment] = [self._inspect(item, images) for item in ordered]
        media = self._with_sound_tracks(ordered, media) if self.config.video_sound else media
        encode = functools.cache(self.tokenizer.encode)  # shrinking images leaves the text as it is

        def lay_out(media: Sequence[Attachment]) -> tuple[list[int], list[Item], Bucket]:
            text, items = self._outline(texts, media)
            ids = encode(text)
            return ids, items, measure(len(ids) + sum(count_tokens(item) - 1 for item in items), items)

        ids, items, footprint = lay_out(media)
        if limits.excess(footprint) and self.config.vision:
            media = adjust(media, lambda trial: not limits.excess(lay_out(trial)[2]), self.config.vision)
            ids, items, footprint = lay_out(media)
        if excess := limits.excess(footprint):
            smallest = "with its images and videos at their smallest, " if footprint.patches else ""
            raise UserError(f"{smallest}the chat {chat.id!r} takes {excess}")
        return self._expand(chat, ids, items)

    def _inspect(self, media: Media, images: int) -> Attachment:
        vision = self.config.vision
        if media.kind == AUDIO and self.config.audio:
            return audio_clips(media.source, media.start, media.end)
        if media.kind == AUDIO or not vision:
            raise UserError(f"the chat has {media.kind} input, but this model has no tower for it")
        if media.kind == IMAGE and vision.tiling:
            return TiledImage(media.source, *image_size(media.source), vision.tiling.most)
        seen: Still | Video
        if media.kind == IMAGE:
            seen = Still(media.source, image_grid(*image_size(media.source), vision, images), vision.prefix_tokens)
        else:
            seen = sample_video(media, vision, self.config.frames)
        if round_up(vision.prefix_tokens, PATCHES_PER_TOKEN) + seen.grid.patches > vision.longest_item:
            raise UserError(f"{source_name(media.source)} is too long and thin for this model's vision tower")
        return seen

    def _with_sound_tracks(self, given: Sequence[Media], media: Sequence[Attachment]) -> list[Attachment]:
        """A track that the chat also gives as audio is heard once."""

        def with_track(part: Media, video: Attachment) -> Attachment:
            if not (isinstance(video, Video) and video.has_sound):
                return video
            track = audio_clips(video.source, part.start, part.end, may_end_early=True)
            is_given = track and any(same_sound(track, other) for other in media if isinstance(other, tuple))
            return video if is_given else replace(video, sound=track)

        return list(map(with_track, given, media))

    def _outline(self, texts: Sequence[str], media: Sequence[Attachment]) -> tuple[str, list[Item]]:
        """The whole text with a single placeholder for each item, and those items."""
        pieces, items, vision = [texts[0]], list[Item](), self.config.vision

        def block(tags: tuple[str, str, str], members: Sequence[Item]) -> str:
            opening, placeholder, closing = tags
            items.extend(members)
            return opening + placeholder * len(members) + closing if members else ""

        for attachment, following in zip(media, texts[1:], strict=True):
            if isinstance(attachment, Still):
                pieces.append(block(_PICTURE, [attachment]))
            elif isinstance(attachment, TiledImage):
                assert vision
                pieces.append(block(_PICTURE, attachment.tiles(vision)))
            elif isinstance(attachment, Video):
                assert vision
                tubelets = attachment.tubelets(vision, self.config.video_pruning)
                lines = "\n".join(label + block(_PICTURE, [tubelet]) for label, tubelet in tubelets)
                pieces += [f"This is a video:\n{lines}\n" if vision.tiling else lines, block(_SOUND, attachment.sound)]
            else:
                pieces.append(block(_SOUND, attachment))
            pieces.append(following)
        return "".join(pieces), items

    def _expand(self, chat: Chat, outline: list[int], items: Sequence[Item]) -> Example:
        """Repeat each item's placeholder, and record where it went."""
        places = [at for at, token in enumerate(outline) if token in self._placeholders] if items else []
        repeats, spans, added = np.ones(len(outline), np.intp), [], 0
        for at, item in zip(places, items, strict=True):
            repeats[at] = tokens = count_tokens(item)
            spans.append(Span(at + added, tokens, item))
            added += tokens - 1
        token_ids, loss_mask = np.array(outline, np.int32), self.template.loss_mask(outline, chat)
        return Example(chat.id, token_ids.repeat(repeats), loss_mask.repeat(repeats), tuple(spans))


def _in_prompt_order(media: Sequence[Media], tags: Sequence[str]) -> list[Media]:
    """The template decides where each kind goes; within a kind, items keep their order."""
    waiting = {}
    for kind, tag in MEDIA_TAGS.items():
        items = [item for item in media if item.kind == kind]
        if tags.count(tag) != len(items):
            raise UserError(f"the chat template wrote {tags.count(tag)} {tag} tags for {len(items)} {kind} parts")
        waiting[tag] = iter(items)
    return [next(waiting[tag]) for tag in tags]
