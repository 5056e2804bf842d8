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

    def answer(self, ids: list[int], log_probs: Sequence[float], entropies: Sequence[float], opening: str) -> Generated:
        """From what was drawn, up to an end token. Box tokens and the user's own tokens are part of the text."""
        end = next((place for place, token in enumerate(ids) if token in self.ends), len(ids))
        text = self._structure.sub("", self.tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False))
        text = opening + text.removeprefix(self._markers.before_answer)
        return Generated(text, end == len(ids), ids[: end + 1], log_probs[: end + 1], entropies[: end + 1])
