"""One spelling, in LaTeX, for each of the ways in which people and models write a number."""

import re
import unicodedata

from omni_jax.rl.answers import STYLED

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALE = re.compile(rf"(?<=[\d}}])(?:[ ~]|\\[, ])*(\\\w+\{{ ?)?({'|'.join(_SCALES)})\b(?(1)[^{{}}]*\}})", re.IGNORECASE)
_MINUS_SIGNS = str.maketrans(dict.fromkeys("\u2212\u2013\u2010\u2011\uff0d", "-"))
_SPELLINGS = {
    r"\{,\}|,\\!": ",",
    r"(?<=\d)(?:\\[, ]|[ \u00a0\u2009\u202f])(?=\d{3}(?![\d/]))": "",  # between thousands
    r"\\[$]|[€£¥₹]": "",
    r"(?:°|\^\{\\circ\}|\^\\circ)[CF]?": "",
    r"(?m)^(?:A:|=>|[→⇒∴>]) ": "",  # these only point at the answer
    r"<<[^<>]*>>": "",  # GSM8K's notes for a calculator
    r"(?<=\d)\*\*(?=\d)": "^",
    r"\*\*|__": "",
    r"\\%| ?percent\b": "%",
    r"\\approx|≈": "=",
    r"(?<![\\a-z])sqrt|√|square root of": r"\\sqrt",
    r"\\sqrt ?(\d+(?:\.\d+)?)": r"\\sqrt{\1}",
    r"π|(?<![\\a-z])pi\b": r"\\pi ",
    r"[\u00d7·]|(?<=\d) (?:x|times) (?=\d)|(?<=\d) ?x ?(?=10\^)": r"\\times ",
    r"÷|divided by": "/",
    r"(?<=\d) plus ": "+",
    r"\b(?i:negative|minus) (?=[\d$\\])": "-",
    r"\^(-\d+|\d{2,})": r"^{\1}",
    r"(?<![\d./])(\d+) (?:and )?(\d+)/(\d+)(?![\d.]\d)": r"\1\\frac{\2}{\3}",  # a mixed number
}


def as_latex(text: str) -> str:
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda part: _as_fraction(part[0]), text)
    # A style around a number is dropped. One around a unit stays, since it marks the unit as such.
    text = STYLED.sub(lambda styled: styled[1] if re.match(r"[^^]*\d", styled[1]) else styled[0], text)
    for spelling, usual in _SPELLINGS.items():
        text = re.sub(spelling, usual, text)
    text = _SCALE.sub(lambda scale: f"*{_SCALES[scale[2].lower()]}", text)
    return unicodedata.normalize("NFKC", text).translate(_MINUS_SIGNS)


def _as_fraction(character: str) -> str:
    top, bottom = unicodedata.normalize("NFKC", character).split("\N{FRACTION SLASH}")
    return rf"\frac{{{top}}}{{{bottom}}}"
