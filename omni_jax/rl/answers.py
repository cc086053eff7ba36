"""Find what a text offers as its answer. A text that hedges offers several, and is right only if they all are."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_LONGEST = 4000  # characters at the end of a text that are searched, so that a reply which rambles costs no time
STYLED = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
ANNOUNCEMENT = re.compile(r"(?i:answer)[*_\"]*(?: is\b[*_]*:?|\s?:)|答案[是为]?[:\uff1a]?")
# A dollar sign opens mathematics only if another closes it, with no space inside either and no digit after.
FORMULA = r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|\$(?!\s)([^$\n]+)(?<!\s)\$(?!\d)"

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_MARKUP = r"(?:[ *$()\[\]]|\\[][(), ;]|\\q?quad)*"
_NEGATION = r"(?:\bnot|n['\u2019]t|\bnever|\bcannot|\bneither|\bnor)\b"
_FEW_WORDS = rf"(?:(?!{_NEGATION}|\bthan\b)[^\n]){{0,24}}"
# Between answers that are offered together: "7 or 8", "7, maybe 8", "B, C", "3:45", "5 to 7", "3 out of 4".
_OR = rf"{_FEW_WORDS}\s*\b[Oo]r\b\s*{_FEW_WORDS}"
_MAYBE = r",? ?(?:maybe|perhaps|possibly|but also|as well as|but it (?:could|might) be)"
_LIST = rf"(?!\) \Z){_MARKUP}(?:{_MAYBE}|[,;/&]|,? ?and|to|(?:out )?of)?{_MARKUP}"  # in "C) A dog", C is a label
_JOINT = re.compile(rf"{_OR}|[:.]|{_LIST}")
_REJECTION = r"\b(?:rul(?:e|es|ed|ing) out|eliminate|exclude|except|anything but|instead of|rather than|wrong answer)"
_FILLER = r"be|is|it|it's|that|the|correct|answer|option|choice|think|believe|choose|pick|equal|to"
_DENIED = re.compile(rf"(?:{_NEGATION}|{_REJECTION})(?: (?:{_FILLER}))*:?{_MARKUP}\Z", re.IGNORECASE)
_VERDICT = r"(?:is|are|was|would be)(?: (?:wrong|incorrect|false|ruled out)|(?: not|n't) (?:it|right|correct|the))"
_WITHDRAWN = re.compile(rf"{_MARKUP}(?:{_VERDICT}\b|cannot be\b|[.?!]\s+(?:Wait, )?(?:[Nn]o[,.:!]|[Aa]ctually,))")
_REACH = 60  # characters beside an answer that can change its meaning


class Mention(NamedTuple):
    start: int
    end: int
    content: str


type Offer = list[Mention]


def after_reasoning(text: str) -> str:
    """Reasoning that never ended gives no answer."""
    answer = text.rpartition("</think>")[2]
    return "" if "<think>" in answer else answer.strip()


def conclusion(text: str) -> str:
    """The part that is searched for an answer, with one way to announce it."""
    answer = after_reasoning(text)[-_LONGEST:].replace("</answer>", "\n").strip()
    return re.sub(r"<answer>|####(?=.*\Z)", "\nAnswer: ", answer)  # before the last line, #### is a heading


def boxes(text: str) -> Iterator[Mention]:
    """One that never closes holds nothing."""
    end = 0
    while box := _BOX.search(text, end):
        depth, end, content = 1, len(text), ""
        for brace in re.finditer(r"\\.|[{}]", text[box.end() :]):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                end, content = box.end() + brace.end(), text[box.end() : box.end() + brace.start()]
                break
        yield Mention(box.start(), end, content.strip())


def offers(text: str, mentions: Iterable[Mention]) -> list[Offer]:
    """The mentions, grouped where they are offered together, without those that the text itself rejects."""
    groups: list[Offer] = []
    for mention in mentions:
        if groups and _are_joined(text[groups[-1][-1].end : mention.start]):
            groups[-1].append(mention)
        else:
            groups.append([mention])
    return [
        group
        for group in groups
        if not (just_before(_DENIED, text, group[0].start) or _WITHDRAWN.match(text, group[-1].end))
    ]


def _are_joined(gap: str) -> bool:
    return len(gap) <= _REACH and bool(_JOINT.fullmatch(gap))


def just_before(pattern: re.Pattern[str], text: str, place: int) -> bool:
    """`pattern` must end in \\Z."""
    return bool(pattern.search(text, max(0, place - _REACH), place))


def final_words(text: str) -> set[str]:
    """Of the last \\boxed{}, or else of a closing #### line, or else of all that follows the reasoning."""
    answer = conclusion(text)
    if boxed := offers(answer, boxes(answer)):
        return {_plain(box.content) for box in boxed[-1]}
    return {_plain(re.split(r"^#### (?=.*\Z)", after_reasoning(text), flags=re.MULTILINE)[-1])}


def _plain(text: str) -> str:
    """Without letter case, spacing, emphasis or a closing full stop."""
    words = " ".join(STYLED.sub(r"\1", unicodedata.normalize("NFC", text)).casefold().split()).removesuffix(".")
    emphasised = re.fullmatch(r"(\*\*|\$)(.+)\1", words)
    return emphasised[2].removesuffix(".") if emphasised else words
