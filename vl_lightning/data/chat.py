"""Turns -> token ids and loss weights, through the model's own chat template."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import jinja2
import numpy as np
from transformers import ProcessorMixin
from transformers.utils.chat_template_utils import render_jinja_template

from vl_lightning.data import limits
from vl_lightning.data.boxes import box_text
from vl_lightning.data.frontend import Frontend
from vl_lightning.data.row import Box, Image, Ref, Turn, Video
from vl_lightning.data.sample import Media
from vl_lightning.errors import RowError, require
from vl_lightning.files import digest

# Typed in a row's text, the tokens of a chat's structure stay text: this mark after their "<" hides them until the
# rendered chat has been split at its real tokens.
_MARK = "\ufdd0"
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\n*", re.DOTALL)
_PROBE = "Is this here?"
_SHORT_PIECE = 16
_MEDIA = (Image, Video)


class Chat:
    def __init__(self, processor: ProcessorMixin, frontend: Frontend) -> None:
        self.tokenizer = processor.tokenizer
        self.frontend = frontend
        self._markers = markers = frontend.markers
        self.template = processor.chat_template or self.tokenizer.chat_template
        require(
            isinstance(self.template, str),
            "The processor has no chat template. Set data.processor_path to one that has, such as an Instruct model's.",
        )
        self.token_ids: dict[str, int] = self.tokenizer.get_added_vocab()
        self._backend = self.tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._splitter = re.compile(f"({'|'.join(map(re.escape, sorted(self.token_ids, key=len, reverse=True)))})")
        self._short_pieces: dict[str, list[int]] = {}
        self._to_hide = re.compile(f"<(?={markers.structure})")
        self._to_show = re.compile(f"<{_MARK}(?={markers.structure})")
        self._between_turns = re.compile(markers.between_turns)
        end = markers.ends[0]
        require(end in self.token_ids, f"The tokenizer has no {end}. Check data.processor_path.")
        self._splits_prompt = False
        self._header = self._ids(markers.assistant, iter(()))
        self._takes_strings = True
        self._takes_strings = _PROBE in self._render([Turn("user", (_PROBE,))], (), [], True)  # some drop them unseen
        # What a thinking template writes before the model's first token is never the model's to learn.
        # A turn with reasoning follows the prompt that turns thinking on, whatever the template's default.
        question = [Turn("user", ("x",))]
        prompts = [self._render(question, (), [], True), self._render(question, (), [], True, enable_thinking=True)]
        require(
            markers.assistant in prompts[0],
            "The processor's template is no chat template: it writes no turns, as is usual for a base model. Set "
            "data.processor_path to a processor that has one, such as that of the Instruct model.",
        )
        self._prefills = [prefill for prompt in prompts if (prefill := prompt.rpartition(markers.assistant)[2])]
        # Where thinking cannot be turned off, every answer follows that prompt. So it keeps its own tokens in training.
        always_thinks = prompts[1] == self._render(question, (), [], True, enable_thinking=False)
        self._fixed_prompt = markers.assistant + "".join(self._prefills[-1:]) if always_thinks else markers.assistant
        self._splits_prompt = self._fixed_prompt != markers.assistant

    def fingerprint(self) -> str:
        return digest(self.template, self.token_ids, self._backend.to_str(), self._splits_prompt)

    def encode(
        self,
        turns: Sequence[Turn],
        tools: Sequence[dict[str, Any]],
        media: list[Media],
        ask: bool = False,
        **flags: Any,
    ) -> tuple[np.ndarray, np.ndarray, int]:
        """Returns the ids, each token's loss weight, and where the last assistant turn's content begins.

        With `ask`, the chat ends with the opening of an assistant turn.
        """
        text = self._render(turns, tools, media, ask, **flags)
        limits.check_text(len(text) - sum(len(item.markup) for item in media))
        answers = [turn for turn in turns if turn.role == "assistant"]
        if ask:
            answers.append(Turn("assistant", (), weight=0.0))
        blocks = self._blocks(text)
        header = self._markers.assistant
        system = self._markers.system
        places = [place for place, block in enumerate(blocks) if block.startswith(header)]
        if len(places) != len(answers):
            raise RowError("template drops a turn", "the chat template lost an assistant turn", "Check the roles.")
        if any(turn.role == "system" for turn in turns[1:]) and not any(b.startswith(system) for b in blocks[1:]):
            raise RowError("template drops a turn", "a system turn is not the first turn", "Move it to the start.")
        # Thinking templates drop the reasoning before the last question. An answer is never learned without it.
        for place, turn in zip(places, answers, strict=True):
            if not ask and turn.is_learned and "</think>" not in blocks[place] and _has_reasoning(turn):
                blocks[place] = self._as_last_turn(turn, media)
        sizes = iter(self._run_lengths(text, media))
        ids: list[int] = []
        spans = []
        answer_start = 0
        for block in blocks:
            start = len(ids)
            ids += self._ids(block, sizes)
            if block.startswith(header):
                answer_start = start + _common_length(ids[start:], self._header)
                prefill = next((text for text in self._prefills if block.startswith(text, len(header))), "")
                given = len(self._ids(prefill, sizes)) if prefill else 0
                spans.append((answer_start + given, len(ids), start, block))
        weights = np.zeros(len(ids), np.float32)
        for (first, stop, start, block), turn in zip(spans, answers, strict=True):
            weights[first:stop] = turn.weight
            for end, weight in reversed(_opening_ends(block, len(header), turn)):
                before = self._ids(block[:end], sizes)
                weights[first : start + _common_length(ids[start:], before)] = weight
        return np.array(ids, np.int64), weights, answer_start

    def text_of(self, turn: Turn, media: list[Media]) -> str:
        """A turn's text, with its boxes as the model writes them."""
        return "".join(self._part_text(part, media) for part in turn.parts if not isinstance(part, _MEDIA))

    def written(self, turn: Turn, media: list[Media]) -> str:
        """What the model is to write for an assistant turn: its text, and its tool calls in the template's form."""
        if not turn.tool_calls:
            return self.text_of(turn, media)
        block = self._as_last_turn(turn, media).removeprefix(self._markers.assistant)
        return self._to_show.sub("<", block.rpartition(self._markers.ends[0])[0]).strip()

    def _as_last_turn(self, turn: Turn, media: list[Media]) -> str:
        return self._blocks(self._render([Turn("user", ("x",)), turn], (), media, False))[-1]

    def _blocks(self, text: str) -> list[str]:
        """One for each turn."""
        return [block for block in self._between_turns.split(text) if block]

    def _render(
        self, turns: Sequence[Turn], tools: Sequence[dict[str, Any]], media: list[Media], ask: bool, **flags: Any
    ) -> str:
        if (tools or any(turn.tool_calls for turn in turns)) and "tool_call" not in self.template:
            raise RowError(
                "template has no tools",
                "the row uses tools, which this model's chat template would leave out",
                "Write the calls as text, or set data.processor_path to a processor whose template has tools.",
            )
        messages = [self._message(turn, media) for turn in turns]
        try:
            [text], _ = render_jinja_template(
                [messages], self._hidden(list(tools)) or None, None, self.template, add_generation_prompt=ask, **flags
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RowError("template refuses the row", str(error), "Check the order and roles of its turns.") from error
        return self.frontend.with_media(text, media)

    def _message(self, turn: Turn, media: list[Media]) -> dict[str, Any]:
        message: dict[str, Any] = {"role": turn.role}
        if any(isinstance(part, _MEDIA) for part in turn.parts):
            message["content"] = []
            for is_media, parts in groupby(turn.parts, lambda part: isinstance(part, _MEDIA)):
                if is_media:
                    message["content"] += [self.frontend.template_part(isinstance(part, Video)) for part in parts]
                else:
                    text = self.text_of(Turn("user", (*parts,)), media)
                    message["content"].append({"type": "text", "text": self._hidden(text)})
        else:
            text = self._hidden(self.text_of(turn, media))
            reasoning = self._hidden(turn.reasoning)
            if turn.role == "assistant" and "reasoning_content" in self.template:
                if not reasoning and (thought := _THOUGHT.match(text)):  # some templates would add a second block
                    reasoning = thought[1].strip("\n")
                    text = text[thought.end() :]
                if reasoning:
                    message["reasoning_content"] = reasoning
            elif reasoning:
                text = f"<think>\n{reasoning}\n</think>\n\n{text}"
            message["content"] = text if self._takes_strings else [{"type": "text", "text": text}]
        if turn.tool_calls:
            message["tool_calls"] = [{"type": "function", "function": self._hidden(call)} for call in turn.tool_calls]
        return message

    def _part_text(self, part: str | Box | Ref, media: list[Media]) -> str:
        if isinstance(part, Box):
            return box_text(part, media, self.frontend)
        return self.frontend.ref_text(part.text) if isinstance(part, Ref) else part

    def _run_lengths(self, text: str, media: list[Media]) -> list[int]:
        """How many tokens each media placeholder in the text stands for."""
        lengths: list[int] = []
        for item in media:
            runs = self.frontend.runs(item.grid)
            lengths += [self.frontend.tokens(item.grid) // runs] * runs
        if sum(map(text.count, {self._markers.image, self._markers.video})) != len(lengths):
            raise RowError(
                "template drops media",
                "the chat template does not show every image and video of the row",
                "Put media in user or tool turns.",
            )
        return lengths

    def _ids(self, text: str, run_lengths: Iterator[int]) -> list[int]:
        if self._splits_prompt and text != self._fixed_prompt and text.startswith(self._fixed_prompt):
            return self._ids(self._fixed_prompt, run_lengths) + self._ids(text[len(self._fixed_prompt) :], run_lengths)
        ids: list[int] = []
        for place, piece in enumerate(self._splitter.split(text)):
            if place % 2:
                is_placeholder = piece in (self._markers.image, self._markers.video)
                ids += [self.token_ids[piece]] * (next(run_lengths) if is_placeholder else 1)
            elif piece:
                ids += self._piece_ids(piece)
        return ids

    def _piece_ids(self, piece: str) -> list[int]:
        if piece in self._short_pieces:
            return self._short_pieces[piece]
        try:
            if _MARK in piece:
                plain = self._to_show.sub("<", piece)
                ids = self.tokenizer.encode(plain, add_special_tokens=False, split_special_tokens=True)
            else:
                ids = self._backend.encode(piece, add_special_tokens=False).ids
        except (TypeError, UnicodeError) as error:
            raise RowError("invalid text", "the text has a lone surrogate", "Save it as valid Unicode.") from error
        if len(piece) <= _SHORT_PIECE and len(self._short_pieces) < 4096:  # role headers and time stamps recur
            self._short_pieces[piece] = ids
        return ids

    def _hidden(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._to_hide.sub(f"<{_MARK}", value)
        if isinstance(value, dict):
            return {self._hidden(key): self._hidden(item) for key, item in value.items()}
        return [self._hidden(item) for item in value] if isinstance(value, list | tuple) else value


def _has_reasoning(turn: Turn) -> bool:
    return bool(turn.reasoning) or any("</think>" in part for part in turn.parts if isinstance(part, str))


def _opening_ends(block: str, start: int, turn: Turn) -> list[tuple[int, float]]:
    """Where each of a turn's weighted openings ends in its rendered text, which may differ in white space."""
    ends = []
    for text, weight in turn.openings:
        pattern = r"\s*".join(map(re.escape, re.findall(r"</?think>|[^\s<]+|<", text)))
        if text[-1:].isspace():
            pattern += r"\s*"
        if found := re.compile(pattern).search(block, start):  # reasoning may be gone
            start = found.end()
            ends.append((start, weight))
    return ends


def _common_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(first), len(second)))
