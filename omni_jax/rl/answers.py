"""Find what a text gives as its answer: the words, the letter of a choice, or a mathematical expression."""

import re
import unicodedata
from collections.abc import Iterator

_LONGEST = 4000  # characters at the end of a text that are searched, so that a reply which rambles costs no time
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_STYLED = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_ANNOUNCED = r"(?:(?i:answer)[*_]*(?: is\b[*_]*:?|\s?:)|####)"

_LETTER = r"[(\[]?(?P<letter>[A-Za-z])\b[)\]]?"
_ENGLISH = r"[AIa](?: (?!or\b|and\b|is\b|because\b)[a-z]|['\u2019])"  # "A dog", "I think"
_ANOTHER_LETTER = r"[\s*$)\]]*(?:[,/&]|or\b|and\b)[\s*$(\[]*(?:(?:or|and) )?" + rf"(?!{_ENGLISH})[A-Z]\b"
_LABEL = re.compile(rf"[\s*$]*{_LETTER}(?:[\s*$]*\.?$|[.:]\s|(?<=\))\s)")  # "B", "(b)", "B: Vitamin C"
_ANNOUNCED_LETTER = re.compile(rf"{_ANNOUNCED}[\s*$]*(?:(?i:option|choice) )?(?!{_ENGLISH}){_LETTER}")
_NAMED_LETTER = re.compile(rf"(?<!not )\b(?!{_ENGLISH})([A-Z])\b(?!\)? is (?:wrong|incorrect|not\b))")
_LISTED_LETTER = re.compile(r"(?:^|\s)\(?([A-Z])[.:)]\s")

_MINUS_SIGNS = str.maketrans(dict.fromkeys("\u2212\u2013\u2010\u2011\uff0d", "-"))
_SPELLINGS = {
    r"\{,\}|,\\!": ",",
    r"(?<=\d)(?:\\,|[\u2009\u202f])(?=\d{3}(?!\d))": "",
    r"\\[$]|[€£¥₹]": "",
    r"(?:°|\^\{\\circ\}|\^\\circ)[CF]?": "",
    r"(?m)^(?:A:|=>|[→⇒∴>]) ": "",  # these only point at the answer
    r"\\%| ?percent\b": "%",
    r"\\approx|≈": "=",
    r"(?<![\\a-z])sqrt|√": r"\\sqrt",
    r"\\sqrt ?(\d+(?:\.\d+)?)": r"\\sqrt{\1}",
    r"π": r"\\pi ",
    r"[\u00d7·]|(?<=\d) ?x ?(?=10\^)": r"\\times ",
    r"÷": "/",
    r"(?<=\d)\*\*(?=\d)": "^",
    r"\*\*|__": "",
    r"\^(-\d+|\d{2,})": r"^{\1}",
    r"(?<![\d./])(\d+) (\d+)/(\d+)(?![\d.]\d)": r"\1\\frac{\2}{\3}",  # a mixed number
}
_NUMBER = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_GROUP = r"(?:\{(?:[^{}]|\{[^{}]*\})*\}|\([-+*/^.\d ]*\d[-+*/^.\d ]*\))"
_FUNCTION = rf"(?:\\[dt]?frac{_GROUP}{_GROUP}|\\sqrt(?:\[\d\])?{_GROUP}|\\pi\b)"
_TERM = rf"(?:{_NUMBER}|{_FUNCTION}|{_GROUP}){_FUNCTION}*(?:\^(?:{_GROUP}|\d))?"
_ARITHMETIC = rf"-?{_TERM}(?: *(?:[-+*/]|\\times|\\cdot) *-?{_TERM})*(?: ?%)?"
# A dollar sign opens mathematics only if another closes it, with no space inside either and no digit after.
_DELIMITED = r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|\$(?!\s)([^$\n]+)(?<!\s)\$(?!\d)"
# Digits within a word or in a unit's power, as in H2O and cm^2, are no number.
_EXPRESSION = re.compile(rf"{_DELIMITED}|(?<![A-Za-z\d_.^])(?<![\^_]\{{)(?<!\^\{{-)({_ARITHMETIC})", re.DOTALL)
_WORD = re.compile(r"(?<![^\s(])(?!(?:sin|cos|tan|log|ln|exp)\b)[^\W\d_]{2,}(?![^\s.,:;!?)'])|[\u3000-\u9fff]")
_HAS_VALUE = re.compile(r"\d|\\(?!text|math|mbox)[a-z]+")
# math-verify knows many more, but takes these for variables or fails on their powers.
_UNIT = re.compile(
    r"(?<=[\d}])(?:\\[,; ]|[~ ])*(?:\\(?:text|mathrm|mbox)\{[^{}\d]*\}|(?<= )[kcm]?m(?:/[sh])?)(?:\^\{?-?\d\}?)?$"
)
PLAIN_NUMBER = re.compile(rf"[-+]?{_NUMBER}")


def after_reasoning(text: str) -> str:
    """Reasoning that never ended gives no answer."""
    answer = text.rpartition("</think>")[2]
    return "" if "<think>" in answer else answer.strip()


def _boxes(text: str) -> Iterator[tuple[int, str]]:
    """Where each \\boxed{} starts, and what it holds. One that never closes holds nothing."""
    for box in _BOX.finditer(text):
        depth, content = 1, ""
        for brace in re.finditer(r"\\.|[{}]", text[box.end() :]):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                content = text[box.end() : box.end() + brace.start()]
                break
        yield box.start(), content.strip()


def final_answer(text: str) -> str:
    """What follows the reasoning: the last \\boxed{} in that, or else what follows its last ####."""
    answer = after_reasoning(text)
    if boxes := list(_boxes(answer[-_LONGEST:])):
        return boxes[-1][1]
    return re.split(r"^#### (?=.*\Z)", answer, flags=re.MULTILINE)[-1]


def plain_words(text: str) -> str:
    """Without letter case, spacing, emphasis or a closing full stop."""
    words = " ".join(_STYLED.sub(r"\1", unicodedata.normalize("NFC", text)).casefold().split()).removesuffix(".")
    emphasised = re.fullmatch(r"(\*\*|\$)(.+)\1", words)
    return emphasised[2].removesuffix(".") if emphasised else words


def stated_letter(text: str) -> str | None:
    """The last choice that is boxed or announced, or else the label that the text starts with.

    It is "" if several letters are stated together, and None if none is.
    """
    answer = _STYLED.sub(r"\1", after_reasoning(text)[-_LONGEST:])
    stated = {}  # by place
    for place, content in _boxes(answer):
        if label := _LABEL.match(content):
            stated[place] = label["letter"]
        elif re.match(_LETTER + _ANOTHER_LETTER, content):
            stated[place] = ""
    for found in _ANNOUNCED_LETTER.finditer(answer):
        stated[found.start()] = "" if re.match(_ANOTHER_LETTER, answer[found.end() :]) else found["letter"]
    if stated:
        return stated[max(stated)].upper()
    label = _LABEL.match(answer)
    return label["letter"].upper() if label and len(set(_LISTED_LETTER.findall(answer))) <= 1 else None


def named_letters(text: str) -> set[str]:
    """Those that it names outside formulas, and does not reject."""
    answer = after_reasoning(text)[-_LONGEST:]
    for _, content in list(_boxes(answer)):
        answer = answer.replace(f"{{{content}}}", "")
    answer = re.sub(_DELIMITED, lambda formula: formula[0] if _LABEL.match(formula[0]) else "", answer)
    return set(_NAMED_LETTER.findall(answer))


def _as_latex(text: str) -> str:
    """One spelling for each of the ways in which people and models write a number."""
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda part: _as_fraction(part[0]), text)
    for spelling, usual in _SPELLINGS.items():
        text = re.sub(spelling, usual, text)
    return unicodedata.normalize("NFKC", text).translate(_MINUS_SIGNS)


def _as_fraction(character: str) -> str:
    top, bottom = unicodedata.normalize("NFKC", character).split("\N{FRACTION SLASH}")
    return rf"\frac{{{top}}}{{{bottom}}}"


def _has_words(text: str) -> bool:
    return bool(_WORD.search(_STYLED.sub("", text)))


def final_expression(text: str) -> str | None:
    """As LaTeX: the final answer if it is a formula, else the expression that it announces, else its last one."""
    answer = _as_latex(final_answer(text)[-_LONGEST:]).strip()
    announced = re.split(_ANNOUNCED, answer)[1:]
    line = (announced[-1].strip().partition("\n")[0] if announced else answer.rpartition("\n")[2]).strip()
    if _HAS_VALUE.search(line) and not _has_words(line):
        return _bare(line)
    if found := _expressions(line) if announced else []:
        while len(found) > 1 and line[found[0].end() : found[1].start()].strip() == "=":
            del found[0]
        if len(found) > 1 and line[found[0].end() : found[1].start()].strip(" ,") == "or":
            return None
        return _content(found[0])
    return _content(found[-1]) if (found := _expressions(answer)) else None


def _expressions(text: str) -> list[re.Match[str]]:
    text = re.sub(r"-\$(?=\d)", " -", text)  # of the same length, so that places in it hold for the original
    return [found for found in _EXPRESSION.finditer(text) if _HAS_VALUE.search(found[0])]


def _content(expression: re.Match[str]) -> str:
    return _bare(next(group for group in expression.groups() if group))


def _bare(formula: str) -> str:
    """Without its delimiters, a closing full stop or a unit."""
    return _UNIT.sub("", re.sub(r"\$|(?<!\\)\\[][()]", "", formula).strip().removesuffix(".")).strip()
