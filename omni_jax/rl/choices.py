"""Find the letters that a text chooses in a multiple-choice question."""

import re

from omni_jax.rl.answers import ANNOUNCEMENT, FORMULA, STYLED, Mention, Offer, boxes, conclusion, just_before, offers

_ENGLISH = r"[AI] (?!(?:or|and|is|as|because|since|here)\b)[a-z]"  # "A dog", "I think"
_PART_OF_A_TERM = r"[A-Za-zÀ-ž\d_^(+#²³₀-₉'\u2019]|[-.]\w|/\d| [=+<>]"  # "f(x)", "C++", "X-ray", "U.S.", "E = 5"
_CAPITAL = rf"(?!{_ENGLISH})[A-Z](?!{_PART_OF_A_TERM})"
_SMALL = rf"[a-z](?!{_PART_OF_A_TERM})(?=[])}}*$.,:/\n]|\Z| or\b| and\b| because\b)"
_LETTER = re.compile(rf"(?<![A-Za-zÀ-ž\d_\\°'\u2019^])(?<!\w[-.])(?:{_CAPITAL}|{_SMALL})")
_OPENING = r"[\s*$(\[\"]*(?:(?i:option|choice|letter|either) [*(]*)?"
_ANNOUNCED = re.compile(rf"(?:{ANNOUNCEMENT.pattern}){_OPENING}\Z")
_CONCLUDED = re.compile(rf"\b(?i:so|thus|therefore|actually|choose|pick|select|go with),?(?: it is| it's)?{_OPENING}\Z")
_CHOSEN = re.compile(rf"(?:\A|[\n,.:]|\b(?i:is|it's|be|say|option|choice)){_OPENING}\Z|{_CONCLUDED.pattern}")
_CLAUSE_ENDS = re.compile(r"[])*$]*(?:[.,:;!\n]|\Z| [-(\u2013\u2014]| (?:is|because|since|as)\b)|\)")
_LABEL = re.compile(rf"{_OPENING}([A-Za-z])(?:[])*$]*\.?\s*\Z|\**[.:)]\**[\s\\~])")  # "B", "(b)", "B: Vitamin C"
_LISTED = re.compile(r"(?:^|\s)[*(]*([A-Z])[.:)]\**\s")


def stated_letters(text: str) -> set[str]:
    """The last choice that is boxed or announced, or else the label that the text starts with."""
    answer, boxed, offered = _read(text)
    stated = [offer for offer in offered if set(offer) & boxed or just_before(_ANNOUNCED, answer, offer[0].start)]
    if stated:
        return _letters(stated[-1])
    if (label := _LABEL.match(answer)) and offered and offered[0][0].start == label.start(1):
        last = offered[-1]
        concludes = just_before(_CONCLUDED, answer, last[0].start) and _CLAUSE_ENDS.match(answer, last[-1].end)
        return _letters(offered[0] + last if concludes else offered[0]) | set(_LISTED.findall(answer))
    return set()


def chosen_letters(text: str) -> set[str]:
    """Those that it states, or else all that it names and does not reject, if it names one as its choice."""
    if stated := stated_letters(text):
        return stated
    answer, _, offered = _read(text)
    named = [letter for offer in offered for letter in offer if letter.content.isupper()]
    # The C of "vitamin C" and the B of "B cells" are no choices.
    chooses = any(just_before(_CHOSEN, answer, at.start) and _CLAUSE_ENDS.match(answer, at.end) for at in named)
    return _letters(named) if chooses else set()


def _read(text: str) -> tuple[str, set[Mention], list[Offer]]:
    """The conclusion with its formulas blanked out, the letters that it boxes, and all that it offers."""
    answer, boxed = STYLED.sub(r"\1", conclusion(text)), set()
    for box in list(boxes(answer)):
        if letters := _boxed_letters(box.content):
            boxed.add(box._replace(content=letters))
        answer = answer[: box.start] + " " * (box.end - box.start) + answer[box.end :]
    answer = re.sub(
        FORMULA, lambda formula: formula[0] if _is_blank_or_label(formula) else "_" * len(formula[0]), answer
    )
    return answer, boxed, offers(answer, sorted([*boxed, *_mentions(answer)]))


def _mentions(text: str) -> list[Mention]:
    return [Mention(*letter.span(), letter[0]) for letter in _LETTER.finditer(text)]


def _is_blank_or_label(formula: re.Match[str]) -> bool:
    content = next(group for group in formula.groups() if group)
    return not content.strip() or bool(_LABEL.match(content))


def _boxed_letters(content: str) -> str:
    """There are none in a formula."""
    first, *_ = offers(content, _mentions(content)) or [[]]
    leads = first and re.fullmatch(_OPENING, content[: first[0].start])
    return "".join(_letters(first)) if leads and (len(first) > 1 or _LABEL.match(content)) else ""


def _letters(offer: Offer) -> set[str]:
    return {letter for mention in offer for letter in mention.content.upper()}
