"""The checkpoint's tokenizer, with a way to keep users' text from becoming control tokens."""

import functools
import re
from collections.abc import Collection, Iterable
from pathlib import Path

import tokenizers

from omni_jax.errors import UserError

# Before a control string, this makes it plain text. It is half a surrogate pair, so no valid text holds it.
PLAIN = "\ud800"
# These give a chat its structure, whether or not the tokenizer calls them special.
_MARKUP = re.compile(
    r"<\|.+\|>|<SPECIAL_\d+>|</?(think|tool_call|tool_response|img|image|video|so_start|so_embedding|so_end)>"
)
_PARALLEL_CHARACTERS = 2048  # for less, waking the library's threads takes longer than the work
_KEPT_CHARACTERS = 16  # the stretches between a template's control tokens are short, and the same in every row


class Tokenizer:
    def __init__(self, path: Path) -> None:
        try:
            self.whole = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"Cannot read {path}: {error}") from None
        added = self.whole.get_added_tokens_decoder()
        # Any other added token is a word, such as a fine-tuned model's "lymphoma", and has its id in all text.
        controls = {id_: token for id_, token in added.items() if token.special or _MARKUP.fullmatch(token.content)}
        self.controls = {token.content: id_ for id_, token in controls.items()}
        self.whole.add_special_tokens([token.content for token in controls.values() if not token.special])
        self.whole.encode_special_tokens = True  # as their characters: `encode` itself gives the live ones their ids
        self.whole.no_truncation()
        self.whole.no_padding()
        self._kept = functools.lru_cache(1024)(self._plain)
        self._control_pattern = live_pattern(self.controls)
        self._openers = re.compile(f"[{re.escape(''.join({'<', *(text[0] for text in self.controls)}))}]")

    def escape(self, text: str, keep: Collection[str] = ()) -> str:
        """Make every control string in `text` plain, except those in `keep`.

        Each character that could open one is marked, so none can form when a template joins or deletes text.
        """
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError("the text holds half a surrogate pair, which is not valid Unicode") from None
        kept = tuple(keep)
        return self._openers.sub(lambda at: at[0] if text.startswith(kept, at.start()) else PLAIN + at[0], text)

    def encode(self, text: str) -> list[int]:
        """The ids that the tokenizer gives the whole text, but with escaped control strings as characters."""
        pieces = self._control_pattern.split(text)
        stretches = [piece.replace(PLAIN, "") for piece in pieces[::2]]
        if len(text) < _PARALLEL_CHARACTERS:
            first, *others = (
                self._kept(one) if len(one) <= _KEPT_CHARACTERS else self._plain(one) for one in stretches
            )
        else:
            first, *others = (one.ids for one in self.whole.encode_batch_fast(stretches, add_special_tokens=False))
        ids = list(first)
        for control, stretch in zip(pieces[1::2], others, strict=True):
            ids.append(self.controls[control])
            ids += stretch
        return ids

    def _plain(self, text: str) -> list[int]:
        return self.whole.encode_batch_fast([text], add_special_tokens=False)[0].ids  # `encode` also finds offsets

    def decode(self, ids: Iterable[int]) -> str:
        return self.whole.decode([int(id_) for id_ in ids], skip_special_tokens=False)


def live_pattern(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches, as group 1, any of `strings` that is not escaped."""
    return re.compile(f"(?<!{PLAIN})({'|'.join(map(re.escape, sorted(strings, key=len, reverse=True)))})")
