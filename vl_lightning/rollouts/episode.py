"""One sequence that grows by the model's answers and by what it is told. Ids are appended, and never rendered again."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import PIL.Image

from vl_lightning.data.encoding import Encoder
from vl_lightning.data.row import Image, Part, Row, Turn
from vl_lightning.data.sample import Media, Sample
from vl_lightning.data.tool_calls import CallFormat, Schema, joined
from vl_lightning.data.transcript import Transcript
from vl_lightning.errors import require
from vl_lightning.files import seed_of
from vl_lightning.options import Generation
from vl_lightning.pack import PASSING, Exchange, Generated
from vl_lightning.rollouts.engine import Engine
from vl_lightning.rollouts.observations import observed

_LONGEST_TOKEN = 128  # characters


class Episode:
    """With `max_length`, each answer may have `options.max_new_tokens`. Without, all that is added shares those."""

    def __init__(
        self,
        prompt: Sample,
        seed: int,
        copy: int,
        engine: Engine,
        options: Generation,
        encoder: Encoder,
        max_length: int | None = None,
    ) -> None:
        self.prompt = prompt
        self.sample = prompt
        """All its tokens so far. Only those that the model wrote are labelled."""
        self.seed = seed
        """From the run's seed, the row and the step. The episodes of a group have the same."""
        self.answers: list[Generated] = []
        self.last_written = ""
        """The last answer, with the stop string that has ended it."""
        self.transcript = Transcript()
        self.frontend = encoder.frontend
        self.call_format = CallFormat(encoder.chat.template)
        self._copy = copy
        self._engine = engine
        self._options = options
        self._encoder = encoder
        self._max_length = max_length or len(prompt.input_ids) + options.longest
        self._is_asked = True

    @property
    def room(self) -> int:
        """The tokens that may still be added."""
        return self._max_length - len(self.sample.input_ids)

    @property
    def exchange(self) -> Exchange:
        """The row's question and references, and the chat before the last answer."""
        assert self.sample.exchange is not None
        return self.sample.exchange

    def begin(self, parts: Sequence[Part], tools: Sequence[Schema]) -> bool:
        """Extends the prompt's last turn, and offers the tools. Returns False if that leaves no room for an answer."""
        *earlier, last = self.exchange.turns
        added = self._limited(Turn("user", tuple(parts)))
        turns = (*earlier, replace(last, parts=joined([*last.parts, *added.parts])))
        offered = Row(*self.call_format.offering(turns, tools or self.exchange.tools))
        media = [*self.prompt.media, *self._planned([added])]
        asked = self._encoder.prompt(offered, media, True, self._options.thinking)
        tokens = {name: getattr(asked, name) for name in ("input_ids", "labels", "media", "prompt_length", "opening")}
        self.prompt = replace(self.prompt, **tokens, exchange=replace(self.exchange, turns=turns), prompt=None)
        self.sample = self.prompt
        self.transcript.opening = added.parts
        return self.room > 0

    async def answer(self) -> Generated:
        """The model's next turn."""
        require(self._is_asked, "An episode can answer again only after `tell` has returned True.")
        self._is_asked = False
        most = min(self._options.longest, self.room)
        options = replace(self._options, max_new_tokens=most)
        if self.answers:
            seed = seed_of(self.seed, self._copy, len(self.answers))
            drawn = await self._engine.generate(self.sample, options, seed, 0)
        else:  # the copies of a prompt share its seed, by which an engine can hold it once
            drawn = await self._engine.generate(self.sample, options, self.seed, self._copy)
        ids = [int(token) for token in drawn.ids]
        engine = type(self._engine).__name__
        require(0 < len(ids) <= most, f"{engine} gave {len(ids)} tokens, where 1 to {most} were asked for.")
        require(len(drawn.log_probs) in (0, len(ids)), f"{engine} must give a log-probability for each id, or none.")
        answer = self._encoder.vocabulary.answer(
            ids, drawn.log_probs, drawn.entropies, self.sample.opening, options.stop
        )
        self.answers.append(answer)
        self.sample = self.sample.extended(answer.ids, is_learned=True)
        self.last_written = self._encoder.vocabulary.answer(ids, (), (), self.sample.opening).text
        self.transcript.turns.append(Turn("assistant", (self.last_written,)))
        if answer.truncated:
            self.transcript.ending = "cut" if most == self._options.longest else "length"
        return answer

    def tell(self, *parts: str | PIL.Image.Image) -> bool:
        """Adds a user's turn. Returns False, and adds nothing, if it would leave no room for an answer."""
        return self.add([Turn("user", observed(parts))])

    def add(self, turns: Sequence[Turn]) -> bool:
        """Likewise a user's turn, or the results of the last answer's calls: all of them, or none."""
        require(not self._is_asked, "An episode can be told something only after an answer.")
        turns = [self._limited(turn) for turn in turns]
        characters = sum(len(part) for turn in turns for part in turn.parts if isinstance(part, str))
        if characters > _LONGEST_TOKEN * self.room:
            return False
        told = self._encoded(turns)
        ends = self._encoder.vocabulary.ends
        closing = [] if self.answers[-1].ids[-1] in ends else ends[:1]  # after a stop string
        ids = [*closing, *told.input_ids]
        if len(ids) >= self.room:  # as after an answer that was cut off
            return False
        chat = (*self.exchange.turns, Turn("assistant", (self.last_written,)), *turns)
        longer = self.sample.extended(ids, is_learned=False, media=told.media)
        self.sample = replace(longer, opening=told.opening, exchange=replace(self.exchange, turns=chat))
        self.transcript.turns += turns
        self._is_asked = True
        return True

    def last_answer(self) -> Generated:
        if not self.answers and self.transcript.failure:
            return Generated("", False)
        require(self.answers, "`Rollouts.play` must await `episode.answer()` at least once.")
        return self.answers[-1]

    def result(self) -> Generated:
        """The last answer's text, with the ids and figures of all answers."""
        ids = [token for answer in self.answers for token in answer.ids]
        log_probs = [value for answer in self.answers for value in answer.log_probs]
        entropies = [value for answer in self.answers for value in answer.entropies]
        return self.last_answer()._replace(ids=ids, log_probs=log_probs, entropies=entropies)

    def to_train(self) -> Sample:
        log_probs = self.result().log_probs
        if not log_probs:
            return self.sample
        by_token = np.zeros(len(self.sample.input_ids), np.float32)
        by_token[self.sample.label_places] = log_probs
        return replace(self.sample, token_values={"sampled_log_probs": by_token})

    def _encoded(self, turns: Sequence[Turn]) -> Sample:
        """The tokens that follow an answer's end token: these turns, and the opening of the next answer."""
        encoder = self._encoder
        question = Turn("user", ("x",))
        chat = [question, Turn("assistant", ("x",)), *self.call_format.answering(turns)]
        whole = encoder.asking(chat, (), self._planned(turns), self._options.thinking)
        end = encoder.vocabulary.ends[0]
        earlier_ends = np.count_nonzero(encoder.asking([question], (), [], self._options.thinking).input_ids == end)
        start = np.flatnonzero(whole.input_ids == end)[earlier_ends] + 1
        return replace(whole, input_ids=whole.input_ids[start:])

    def _limited(self, turn: Turn) -> Turn:
        """With the pixel limits that the row's source or record has given its first image."""
        first = next((part for part in Row(self.exchange.turns).media if isinstance(part, Image)), Image(b""))
        parts = [
            Image(part.source, first.max_pixels, first.min_pixels) if isinstance(part, Image) else part
            for part in turn.parts
        ]
        return replace(turn, parts=tuple(parts))

    def _planned(self, turns: Sequence[Turn]) -> list[Media]:
        planned = [self._encoder.planner.plan(part) for part in Row(tuple(turns)).media]
        return [replace(item, key=PASSING + item.key) for item in planned]
