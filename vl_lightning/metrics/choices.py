"""Which options a final answer chooses."""

import re
from collections.abc import Mapping
from string import ascii_uppercase

from vl_lightning.metrics.reading import DOUBT, Final

_LONGEST = 2000  # characters that are read at either end
_MARKUP = re.compile(r"\\(?:text|math)[a-z]{0,2}(?=\{)|\\[()\[\]]|[*_`$\"“”{}]")
_WORD = r"(?i:options?|choices?|letter|选项)"
_ALONE = r"(?<![A-Za-z0-9'’])[A-Z](?![A-Za-z0-9]|['’][a-z]|-[a-z])"
_LETTER = re.compile(_ALONE)
_ONE = rf"(?:{_WORD} ?)?[(\[']?{_ALONE}[)\]']?"
_ONLY_LETTERS = re.compile(rf"(?:{_WORD}|(?i:and|both|only)\b|{DOUBT}|{_ALONE}|[和与及]|\W)++")
_LEADING = re.compile(
    rf"\W{{0,3}}?{_ONE}(?:(?:, and |, ?| and | ?[&+/、和] ?){_ONE}(?! (?:is|has|was|would|does)\b))*+"
)
_ARTICLE = re.compile(r"[AI] (?!(?:and|or|is|because|since|as)\b)[a-z]")
_MARKED = re.compile(
    rf"\(([A-Z])\)|{_WORD} ?({_ALONE})|^[ -]*+([A-Z])[.):](?!\w)|({_ALONE}) is (?:the )?(?:correct|right|best)"
    rf"|(?i:\bis|it's|\bbe|choose|pick|select|go with|answer|so|选|是)(?:[:,]| -)? ?"
    rf"({_ALONE})(?! (?!because|since|as\b)[a-z])",
    re.MULTILINE,
)
_DENIAL = re.compile(r"(?i)\b(?:not|neither|none|no|never|wrong|incorrect|cannot|except)\b|n['’]t\b|不")
_CONCLUSION = re.compile(r"(?i)\b(?:so|therefore|thus|hence|correct|right|best|choose|pick|select|go with|must)\b|选")
_REASON = re.compile(r"(?i)\b(?:because|since|as|which|but|while|whereas)\b|, not\b")
_SENTENCES = re.compile(r"\n|(?<=[a-z)][.!?]) (?=[A-Z(])|。")
_IN_QUESTION = re.compile(r"(?:^|(?<=\s))\(?([A-Z])[.):] ?")


def options_in(question: str) -> dict[str, str]:
    """Those that a question lists from A on, as in "A. saw" or "(A) saw"."""
    marks: list[re.Match[str]] = []
    for mark in _IN_QUESTION.finditer(question):
        if mark[1] == "A":
            marks = [mark]
        elif marks and ord(mark[1]) == ord(marks[-1][1]) + 1:
            marks.append(mark)
    if len(marks) < 2:
        return {}
    ends = [mark.start() for mark in marks[1:]] + [len(question)]
    return {
        mark[1]: question[mark.end() : end].partition("\n")[0].strip(" ,;")
        for mark, end in zip(marks, ends, strict=True)
    }


def read_choice(final: Final, options: Mapping[str, str]) -> str | None:
    """The chosen letters, as in "B" or "A, C". None for a text that chooses nothing, or hedges."""
    reader = _Reader(options)
    text = _plain(final.text)
    if len(text) > 2 * _LONGEST:
        text = f"{text[:_LONGEST]}\n{text[-_LONGEST:]}"
    letters = reader.of_all(text)
    if letters is None and final.is_stated:
        letters = reader.leading(text)
    if letters is None:
        letters = reader.in_prose(text)
    if letters is None and final.earlier and not _DENIAL.search(text):
        return read_choice(Final(final.earlier[0], True, final.earlier[1:]), options)
    if not letters or not letters <= reader.letters:
        return None
    return ", ".join(sorted(letters))


def _plain(text: str) -> str:
    text = _MARKUP.sub("", text.translate(str.maketrans("（），：；ＡＢＣＤＥ", "(),:;ABCDE")))
    text = re.sub(r"(?<!\w)['‘]([A-Z])['’](?!\w)", r"\1", text)
    return re.sub(r"[^\S\n]++", " ", text).strip()


def _comparable(text: str) -> str:
    return text.strip(" .。'").casefold()


class _Reader:
    """Each way to read gives None where it does not apply, and no letters for a hedge."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self.letters = set(options or ascii_uppercase)
        self._texts = {letter: _comparable(_plain(text)) for letter, text in options.items()}
        # An option that is a letter itself would be taken for a label.
        self._by_text = {
            text: letter for letter, text in self._texts.items() if text and text.upper() not in self.letters
        }
        longest_first = "|".join(map(re.escape, sorted(self._by_text, key=len, reverse=True))) or "(?!)"
        # The option "5" is not part of "-5", "0.5" or "5.2".
        self._option = re.compile(rf"(?i)(?<![a-z0-9-])(?<!\d[.,])(?:{longest_first})(?![a-z0-9]|[.,]\d)")

    def of_all(self, text: str) -> set[str] | None:
        """For a text that is nothing but letters and options' texts."""
        comparable = _comparable(text)
        labelled = re.fullmatch(r"\(?([a-z])[.):]? ?(.*)", comparable, re.DOTALL)
        if labelled and self._texts.get(labelled[1].upper()) == labelled[2]:
            return {labelled[1].upper()}
        if comparable in self._by_text:
            return {self._by_text[comparable]}
        if self._is_run_of_letters(run := text.strip(" .()[]")):
            return set(run)
        lettered = self._lettered(text)
        if not _ONLY_LETTERS.fullmatch(lettered):
            lettered = text.upper()
        if not _ONLY_LETTERS.fullmatch(lettered):
            return None
        letters = set(_LETTER.findall(lettered))
        return set() if len(letters) > 1 and re.search(f"{DOUBT}|[/?|]", lettered) else letters

    def leading(self, text: str) -> set[str] | None:
        """For a text that opens with its choice, and may go on to explain it."""
        lead = _LEADING.match(text)
        if not lead or _ARTICLE.match(text):
            return None
        letters = set(_LETTER.findall(lead[0]))
        rest = text[lead.end() :]
        if re.match(r" (?:is|are) (?:not|wrong|incorrect)\b", rest):
            return None
        if correction := re.search(
            rf"(?i:\b(?:wait|actually|I mean|sorry))\W{{1,3}}(?:it is |it's )?({_ALONE})\W*$", rest
        ):
            return {correction[1]}
        labels = set(re.findall(r"(?<![\w(])([A-Z])[.)] ", rest)) & self.letters
        is_list = len(labels - letters) > 1 and not _DENIAL.search(rest)
        return set() if is_list or "/" in lead[0] or self._offers_another(rest, letters) else letters

    def in_prose(self, text: str) -> set[str] | None:
        sentences = [sentence.strip() for sentence in _SENTENCES.split(text) if sentence.strip()]
        marked = [(sentence, letters) for sentence in sentences if (letters := self._marked(sentence))]
        if not marked:
            named = {self._letter_of(match) for match in self._option.finditer(text)}
            marked = [(sentence, named) for sentence in sentences if self._option.search(sentence)]
        if not marked:
            return None
        sentence, letters = marked[-1]
        claim = _REASON.split(sentence)[0]
        is_the_only_one = all(others == letters for _, others in marked)
        stands_alone = len(marked) > 1 and self.of_all(sentence) and not self._is_listed(marked[-2][0], sentences)
        if len(letters) == 1 and (is_the_only_one or stands_alone or _CONCLUSION.search(claim)):
            is_denied = _DENIAL.search(self._option.sub("", claim))
            is_second = not is_the_only_one and re.match(DOUBT, sentence)
            if not (is_denied or is_second):
                return set() if self._offers_another(sentence, letters, either_side=True) else letters
        first, *others = sentences
        if (
            others
            and not self.of_all(others[0])
            and not re.match(DOUBT, others[0])
            and not self._is_next(first, others[0])
        ):
            return self.of_all(first)
        return None

    def _marked(self, sentence: str) -> set[str]:
        """The letters that a sentence uses as options' names."""
        letters = {"".join(groups) for groups in _MARKED.findall(sentence)}
        lead = _LEADING.match(sentence)
        if lead and re.match(r"$|[,.]| ?[-–—(]| (?:because|since)\b", sentence[lead.end() :]):
            letters |= set(_LETTER.findall(lead[0]))
        for linked in re.finditer(rf"({_ALONE})\)?(?:,| and| ?/) ?\(?(?=({_ALONE})(?! [a-z]+ [a-z]))", sentence):
            if letters & set(linked.groups()):
                letters |= set(linked.groups())
        return letters & self.letters

    def _offers_another(self, text: str, chosen: set[str], either_side: bool = False) -> bool:
        lettered = self._lettered(text)
        offered = re.findall(
            rf"(?:{DOUBT}|(?i:could|might|may)(?: also)? be)(?: [a-z]+){{0,2}},? ?\(?({_ALONE})", lettered
        )
        if either_side:
            offered += re.findall(rf"({_ALONE})\)?,? {DOUBT}", lettered)
        is_ruled_out = re.search(r"(?i)\b(?:not|neither|than|unlike)\b", lettered)
        return bool((set(offered) & self.letters) - chosen) and not is_ruled_out

    def _is_listed(self, sentence: str, sentences: list[str]) -> bool:
        """Whether it is the last sentence but one, and begins with a label as the last does."""
        return sentence == sentences[-2] and bool(re.match(r"\W{0,3}[A-Z][.):]", sentence))

    def _is_next(self, first: str, second: str) -> bool:
        return first.lstrip("(").startswith("A") and bool(re.match(r"\(?B[.):]", second))

    def _is_run_of_letters(self, text: str) -> bool:
        """Such as "AC". Where the options are unknown, only alphabetical order tells it from a word."""
        if not 1 < len(text) == len(set(text)) or not set(text) <= self.letters:
            return False
        return bool(self._texts) or list(text) == sorted(text) and text[-1] <= "J"

    def _lettered(self, text: str) -> str:
        return self._option.sub(lambda match: f" {self._letter_of(match)}", text).replace("  ", " ")

    def _letter_of(self, match: re.Match[str]) -> str:
        return self._by_text.get(match[0].casefold(), "")
