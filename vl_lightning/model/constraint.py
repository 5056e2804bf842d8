"""Which tokens may come next in an answer that is to fit a JSON schema."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import llguidance
import llguidance.hf
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vl_lightning.data.vocabulary import Vocabulary
from vl_lightning.errors import require
from vl_lightning.json_schema import Schema, lark_rule
from vl_lightning.model.decoding import Draft
from vl_lightning.pack import upload

_OPEN = "<think>"
_CLOSE = "</think>"
_lexicons: WeakKeyDictionary[Vocabulary, "_Lexicon"] = WeakKeyDictionary()


class _Lexicon:
    """A vocabulary for llguidance, which by itself would keep all added tokens out of strings, the user's too."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = vocabulary.tokenizer
        added = self._tokenizer.get_added_vocab()
        self.marks = {text: added[text] for text in (_OPEN, _CLOSE) if text in added}
        """Those that are one token each."""
        stock = llguidance.hf.from_tokenizer(self._tokenizer, eos_token=vocabulary.ends, slices=[])
        self.tokens = [stock.decode_bytes([token]) for token in range(stock.vocab_size)]
        self.eos_token_id = vocabulary.ends[0]
        banned = np.flatnonzero(vocabulary.banned(len(self.tokens))).tolist()
        self.special_token_ids = [*banned, *vocabulary.ends, *self.marks.values()]
        self.guidance = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=vocabulary.ends)
        firsts = {self._tokenizer.encode(text, add_special_tokens=False)[0] for text in (_OPEN, f" {_OPEN}")}
        self.openers = sorted(token for token in firsts if self.tokens[token].strip())
        """The tokens that begin reasoning."""
        self.breaks_line = np.array([b"\n" in text or b"\r" in text for text in self.tokens])

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)

    def grammar(self, schema: Schema, is_reasoning: bool) -> str:
        """`is_reasoning`: the template has opened the reasoning."""
        opening = f"<[{self.marks[_OPEN]}]>" if _OPEN in self.marks else f'"{_OPEN}"'
        reasoning = f'reasoning[lazy]: /(?s:.*)/ "{_CLOSE}"'
        if _CLOSE in self.marks:
            reasoning = f"reasoning: /(?s:.*)/ <[{self.marks[_CLOSE]}]>"
        before = "reasoning GAP?" if is_reasoning else f'" "? ({opening} reasoning GAP?)?'
        return "\n".join([f"start: {before} answer", reasoning, r"GAP: /[ \n]{1,2}/", f"answer: {lark_rule(schema)}"])


@dataclass
class _Walk:
    matcher: llguidance.LLMatcher
    text: bytes
    """The template's opening, and what the matcher has taken."""
    ids: list[int] = field(default_factory=list)

    @property
    def is_reasoning(self) -> bool:
        return self.text.lstrip().startswith(b"<") and _CLOSE.encode() not in self.text


class Grammar:
    """The answers that fit a schema: JSON, after any reasoning."""

    def __init__(self, schema: Schema, vocabulary: Vocabulary) -> None:
        if vocabulary not in _lexicons:
            _lexicons[vocabulary] = _Lexicon(vocabulary)
        self._lexicon = _lexicons[vocabulary]
        self._schema = schema
        self._fresh: dict[bool, llguidance.LLMatcher] = {}

    def matcher(self, is_reasoning: bool) -> llguidance.LLMatcher:
        """At the start of an answer."""
        if is_reasoning not in self._fresh:
            grammar = self._lexicon.grammar(self._schema, is_reasoning)
            self._fresh[is_reasoning] = llguidance.LLMatcher(self._lexicon.guidance, grammar, log_level=0)
        return self._fresh[is_reasoning].deep_copy()

    def longest_start(self, text: str) -> str:
        """As much of a text as an answer could begin with."""
        ids = self._lexicon(text)
        count = self.matcher(False).try_consume_tokens(ids)
        return text if count == len(ids) else self._lexicon.guidance.decode_str(ids[:count])


class Constraint(Grammar):
    """All that it holds of a draft follows from the draft's ids, so a draft may begin again.

    Reasoning and line breaks are only for a model that means them. Another would get there because all that it prefers
    is barred, and spend its tokens on them.
    """

    def __init__(self, schema: Schema, vocabulary: Vocabulary) -> None:
        super().__init__(schema, vocabulary)
        self._walks: dict[Draft, _Walk] = {}
        self._tables: tuple[Tensor, Tensor] | None = None

    def prepare(self, drafts: Sequence[Draft | None], device: torch.device) -> None:
        """For one further token of these slots."""
        self._walks = {draft: walk for draft, walk in self._walks.items() if not draft.is_done}
        bits = np.full((len(drafts), -(-len(self._lexicon.tokens) // 32) * 4), 255, np.uint8)
        states = np.zeros((len(drafts), 2), bool)
        for slot, draft in enumerate(drafts):
            if draft:
                walk = self._walk_of(draft)
                bits[slot] = _next_tokens(walk.matcher)[: bits.shape[1]]
                states[slot] = walk.is_reasoning, bool(walk.text.strip())
        self._bits = upload(bits, device)
        self._is_reasoning, self._has_begun = upload(states, device).split(1, dim=1)

    def allowed(self, logits: Tensor) -> Tensor:
        """(slots, vocabulary) -> likewise, of flags."""
        device = logits.device
        if self._tables is None:
            padded = np.pad(self._lexicon.breaks_line, (0, logits.shape[1] - len(self._lexicon.tokens)))
            self._tables = upload(padded, device), upload(np.array(self._lexicon.openers, np.int64), device)
        breaks_line, openers = self._tables
        shifts = torch.arange(8, dtype=torch.uint8, device=device)
        flags = (self._bits[:, :, None] >> shifts & 1).flatten(1).bool()
        flags = F.pad(flags, (0, logits.shape[1] - flags.shape[1]))
        may_break = self._is_reasoning | breaks_line[logits.argmax(dim=1, keepdim=True)]
        flags &= may_break | ~breaks_line
        probabilities = (logits.index_select(1, openers) - logits.logsumexp(dim=1, keepdim=True)).exp()
        may_open = self._has_begun | (probabilities > 0.5)
        return flags.index_copy(1, openers, flags.index_select(1, openers) & may_open)

    def _walk_of(self, draft: Draft) -> _Walk:
        walk = self._walks.get(draft)
        if walk is None or draft.ids[: len(walk.ids)] != walk.ids:
            walk = self._walks[draft] = _Walk(self.matcher(is_reasoning=bool(draft.opening)), draft.opening.encode())
        further = draft.ids[len(walk.ids) :]
        walk.matcher.consume_tokens(further)
        walk.text += b"".join(self._lexicon.tokens[token] for token in further)
        walk.ids += further
        return walk


def _next_tokens(matcher: llguidance.LLMatcher) -> np.ndarray:
    """A bit for each token."""
    bits = matcher.compute_bitmask()
    cause = matcher.get_error().partition("\n")[0]
    require(not cause, f"model.generation.json_schema cannot be enforced: {cause}. Make the schema simpler.")
    return np.frombuffer(bits, np.uint8)
