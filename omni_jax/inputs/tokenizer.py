"""The checkpoint's tokenizer, with a way to keep users' text from becoming control tokens."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import tokenizers

from omni_jax.errors import UserError

# Before a control string, this makes it plain text. It is half a surrogate pair, so no valid text holds it.
PLAIN = "\ud800"


class Tokenizer:
    def __init__(self, path: Path) -> None:
        try:
            self.whole = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"Cannot read {path}: {error}") from None
        self.controls = {token.content: id_ for id_, token in self.whole.get_added_tokens_decoder().items()}
        self._plain = tokenizers.Tokenizer(self.whole.model)
        self._plain.normalizer = self.whole.normalizer
        self._plain.pre_tokenizer = self.whole.pre_tokenizer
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
        first, *others = self._plain.encode_batch_fast(stretches, add_special_tokens=False)
        ids = first.ids
        for control, stretch in zip(pieces[1::2], others, strict=True):
            ids.append(self.controls[control])
            ids += stretch.ids
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return self.whole.decode([int(id_) for id_ in ids], skip_special_tokens=False)


def live_pattern(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches, as group 1, any of `strings` that is not escaped."""
    return re.compile(f"(?<!{PLAIN})({'|'.join(map(re.escape, sorted(strings, key=len, reverse=True)))})")
