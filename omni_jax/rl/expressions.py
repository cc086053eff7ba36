"""Find the number or formula that a text gives as its answer."""

import re

from omni_jax.rl.answers import ANNOUNCEMENT, FORMULA, STYLED, Mention, Offer, boxes, conclusion, just_before, offers
from omni_jax.rl.notation import as_latex

NUMBER = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_GROUP = r"(?:\{(?:[^{}]|\{[^{}]*\})*\}|\([-+*/^.\d ]*\d[-+*/^.\d ]*\))"
_FUNCTION = rf"(?:\\[dt]?frac{_GROUP}{_GROUP}|\\sqrt(?:\[\d\])?{_GROUP}|\\pi\b)"
_TERM = rf"(?:{NUMBER}|{_FUNCTION}|{_GROUP})(?: ?{_FUNCTION})*(?:\^(?:{_GROUP}|\d))?"
_ARITHMETIC = rf"-?{_TERM}(?: *(?:[-+*/]|\\times|\\cdot) *-?{_TERM})*(?: ?%)?"
# Digits within a word or in a unit's power, as in H2O, COVID-19 and cm^2, are no number.
_NOT_IN_A_WORD = r"(?<![A-Za-z\d_.^])(?<![A-Za-z]-)(?<![\^_]\{)(?<!\^\{-)(?<!\^-)"
_EXPRESSION = re.compile(rf"{FORMULA}|{_NOT_IN_A_WORD}({_ARITHMETIC})", re.DOTALL)
_HAS_VALUE = re.compile(r"\d|\\(?!text|math|mbox)[a-z]+|\b[a-z] ?[-+=] ?[a-z]\b")
_FUNCTION_NAME = r"(?:sin|cos|tan|log|ln|exp)"
_SHORT_WORD, _LONG_WORD = r"(?<![^\s(])[^\W\d_]{2}(?![^\s.,:;!?)'/^])", r"(?<![\w\\{])[^\W\d_]{3}"
_WORD = re.compile(rf"(?!(?:arc)?{_FUNCTION_NAME})(?:{_SHORT_WORD}|{_LONG_WORD})|[\u3000-\u9fff]")

# What makes a number in a sentence a bound, or a part of a larger formula.
_UP_TO = r"(?<!add )(?<!adds )(?<!sum )(?<!sums )(?<!come )(?<!comes )up to"
_BOUND_IN_WORDS = rf"\b(?:than(?: or equal to)?|at least|at most|{_UP_TO}|over|under|above|below)"
_BOUND = rf"{_BOUND_IN_WORDS}|[<>≤≥≠±]=?|!=|\+/|\\[lgn]eq?|\\pm"
_OPERATOR = r"\b(?:[a-z]|is) -|[a-z] ?[+*/^]|[a-z}][({]|[∛∜]"  # as in x - 7, x/7 and f(7)
_OPERATION = rf"\b(?:{_FUNCTION_NAME}(?:_?\d+)? ?\(?|(?:root|half|{_FUNCTION_NAME}) of|twice|choose)"
_QUALIFIER_BEFORE = re.compile(rf"(?:{_BOUND}|{_OPERATOR}|{_OPERATION})[ $]*\Z", re.IGNORECASE)
_QUALIFYING_WORDS = (
    r"(?:or (?:more|less|fewer)|(?:more|less|fewer) than|choose|squared|cubed|factorial"
    r"|and a half|thirds?|fourths?|fifths?|tenths?)\b"
)

# A letter that touches its number is a variable. math-verify's own list would take 2t and 3ab for 2 and 3.
_UNIT_NAME = r"(?:[kcm]m|[km]g|m[lLs]|ft|lbs?|mph|min|k?Hz|(?<=[ ,;~])[mgshLNJWVK])(?:/[sh])?"
_UNIT_IN_WORDS = rf"\\(?:text|mathrm|mbox)\{{(?! ?(?:[ei]\}}|or\b|{_QUALIFYING_WORDS}))[^{{}}\d]*\}}"
_UNIT = re.compile(rf"(?:(?<=[\d}})])|(?<=\\pi))(?:\\[,; ]|[~ ])*(?:{_UNIT_IN_WORDS}|{_UNIT_NAME})(?:\^\{{?-?\d\}}?)?$")

_VARIABLES = rf"(?!{_UNIT_NAME}|st|nd|rd|th)[a-zA-Z]{{1,2}}\b"
_QUALIFIER_AFTER = re.compile(rf"{_VARIABLES}|[+^‰]| ?[-+*] ?[a-z]\b| ?/ ?[nxyz]\b|[ -]{_QUALIFYING_WORDS}")


def final_expressions(text: str) -> list[str]:
    """What it last boxes or announces, or else its last expression. There are several if it hedges."""
    answer = conclusion(text)
    boxed = list(boxes(answer))
    rest = as_latex(answer[boxed[-1].end :] if boxed else answer)
    if (announced := _announced(rest)) is not None:
        return announced
    if not (upheld := offers(answer, boxed)):
        return _last(rest)
    contents = [_last(as_latex(box.content).replace("\n", " ")) for box in upheld[-1]]
    return [expression for content in contents for expression in content] if all(contents) else []


def _announced(text: str) -> list[str] | None:
    """None if no expression is announced."""
    if not (announcements := list(ANNOUNCEMENT.finditer(text))):
        return None
    rest = text[announcements[-1].end() :].lstrip()
    start, line = len(text) - len(rest), rest.partition("\n")[0]
    end = start + len(line)
    in_line = [offer for offer in _offers(text) if offer[-1].start >= start and offer[0].start < end]
    goes_on = in_line and in_line[0][-1].start > end  # as in a next line that starts with "Or"
    if _is_formula(line) and not goes_on:
        return [_bare(line)] if offers(text, [Mention(start, start + len(line.removesuffix(".")), line)]) else None
    return _contents(text, in_line[0]) if in_line else None


def _last(text: str) -> list[str]:
    if _is_formula(line := text.strip().rpartition("\n")[2]):
        return [_bare(line)]
    offered = _offers(text)
    is_overruled = offered and ANNOUNCEMENT.search(text, offered[-1][-1].end)  # "Of 7 cats, the answer is none"
    return _contents(text, offered[-1]) if offered and not is_overruled else []


def _is_formula(line: str) -> bool:
    return bool(_HAS_VALUE.search(line)) and not _WORD.search(STYLED.sub("", line))


def _offers(text: str) -> list[Offer]:
    """Of a sum and its result, as in 6 * 7 = 42, only the result."""
    text = re.sub(r"-\$(?=\d)", " -", text)  # of the same length, so that places in it hold for the original
    found = [match for match in _EXPRESSION.finditer(text) if _HAS_VALUE.search(match[0])]
    mentions = [Mention(*match.span(), _bare(next(filter(None, match.groups())))) for match in found]
    return [offer for offer in offers(text, mentions) if not re.match(r" *= *[-$\d\\]", text[offer[-1].end :])]


def _contents(text: str, offer: Offer) -> list[str]:
    if just_before(_QUALIFIER_BEFORE, text, offer[0].start) or _QUALIFIER_AFTER.match(text, offer[-1].end):
        return []
    return [mention.content for mention in offer]


def _bare(formula: str) -> str:
    """Without its delimiters, a closing full stop or a unit."""
    return _UNIT.sub("", re.sub(r"\$|(?<!\\)\\[][()]", "", formula).strip().removesuffix(".")).strip()
