"""Which tokens end an answer, which must never be drawn, and how ids become text."""

import re
from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedTokenizerBase

from vl_lightning.data.frontend import Markers
from vl_lightning.pack import Generated


class Vocabulary:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, markers: Markers) -> None:
        self.tokenizer = tokenizer
        self.ends: list[int] = tokenizer.convert_tokens_to_ids(list(markers.ends))
        self._markers = markers
        self._structure = re.compile(f"<{markers.structure}")
        added = tokenizer.get_added_vocab().items()
        self._banned = [number for text, number in added if self._structure.fullmatch(text) and number not in self.ends]

    def banned(self, size: int) -> np.ndarray:
        """(size,): the chat's structure, placeholders for media, and the matrix's spare rows."""
        banned = np.arange(size) >= len(self.tokenizer)
        banned[self._banned] = True
        return banned

    def has_ended(self, ids: list[int], stop: Sequence[str]) -> bool:
        """With its last token."""
        if ids[-1] in self.ends or not stop:
            return ids[-1] in self.ends
        tail = self._text(ids[-max(len(text.encode()) for text in stop) :])  # a token has at least a byte
        return any(text in tail for text in stop)

    def answer(
        self,
        ids: list[int],
        log_probs: Sequence[float],
        entropies: Sequence[float],
        opening: str,
        stop: Sequence[str] = (),
    ) -> Generated:
        """From what was drawn, up to an end token or a stop string. The text has neither."""
        end = next((place for place, token in enumerate(ids) if token in self.ends), len(ids))
        text = self._text(ids[:end])
        stops = [text.index(item) for item in stop if item in text]
        text = opening + text[: min(stops, default=len(text))].removeprefix(self._markers.before_answer)
        is_cut = end == len(ids) and not stops
        return Generated(text, is_cut, ids[: end + 1], log_probs[: end + 1], entropies[: end + 1])

    def _text(self, ids: list[int]) -> str:
        """Box tokens and the user's own tokens are part of it."""
        return self._structure.sub("", self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))
