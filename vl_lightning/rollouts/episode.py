"""One sequence that grows by the model's answers and by what it is told. Ids are appended, and never rendered again."""

import io
from dataclasses import replace

import numpy as np
import PIL.Image

from vl_lightning.data.encoding import Encoder
from vl_lightning.data.row import Image, Turn
from vl_lightning.data.sample import Sample
from vl_lightning.errors import require
from vl_lightning.files import seed_of
from vl_lightning.options import Generation
from vl_lightning.pack import Generated
from vl_lightning.rollouts.engine import Engine


class Episode:
    """Its answers and all that it is told share `options.max_new_tokens`."""

    def __init__(
        self, prompt: Sample, seed: int, copy: int, engine: Engine, options: Generation, encoder: Encoder
    ) -> None:
        self.prompt = prompt
        self.sample = prompt
        """All its tokens so far. Only those that the model wrote are labelled."""
        self.answers: list[Generated] = []
        self._seed = seed
        self._copy = copy
        self._engine = engine
        self._options = options
        self._encoder = encoder
        self._is_asked = True

    @property
    def room(self) -> int:
        """The tokens that may still be added."""
        return self._options.longest - (len(self.sample.input_ids) - len(self.prompt.input_ids))

    async def answer(self) -> Generated:
        """The model's next turn."""
        require(self._is_asked, "An episode can answer again only after `tell` has returned True.")
        self._is_asked = False
        options = replace(self._options, max_new_tokens=self.room)
        if self.answers:
            seed = seed_of(self._seed, self._copy, len(self.answers))
            drawn = await self._engine.generate(self.sample, options, seed, 0)
        else:  # the copies of a prompt share its seed, by which an engine can hold it once
            drawn = await self._engine.generate(self.sample, options, self._seed, self._copy)
        ids = [int(token) for token in drawn.ids]
        engine = type(self._engine).__name__
        require(0 < len(ids) <= self.room, f"{engine} gave {len(ids)} tokens, where 1 to {self.room} were asked for.")
        require(len(drawn.log_probs) in (0, len(ids)), f"{engine} must give a log-probability for each id, or none.")
        answer = self._encoder.vocabulary.answer(
            ids, drawn.log_probs, drawn.entropies, self.sample.opening, options.stop
        )
        self.answers.append(answer)
        self.sample = self.sample.extended(answer.ids, is_learned=True)
        return answer

    def tell(self, *parts: str | PIL.Image.Image) -> bool:
        """Adds a user's turn. Returns False, and adds nothing, if it would leave no room for an answer."""
        require(not self._is_asked, "An episode can be told something only after an answer.")
        turn = Turn("user", tuple(part if isinstance(part, str) else _as_image(part) for part in parts))
        told = self._encoder.next_question(turn, self._options.thinking)
        ends = self._encoder.vocabulary.ends
        closing = [] if self.answers[-1].ids[-1] in ends else ends[:1]  # after a stop string
        ids = [*closing, *told.input_ids]
        if len(ids) >= self.room:  # as after an answer that was cut off
            return False
        exchange = self.sample.exchange
        assert exchange is not None
        turns = (*exchange.turns, Turn("assistant", (self.answers[-1].text,)), turn)
        longer = self.sample.extended(ids, is_learned=False, media=told.media)
        self.sample = replace(longer, opening=told.opening, exchange=replace(exchange, turns=turns))
        self._is_asked = True
        return True

    def result(self) -> Generated:
        """The last answer's text, with the ids and figures of all answers."""
        require(self.answers, "`Rollouts.play` must await `episode.answer()` at least once.")
        ids = [token for answer in self.answers for token in answer.ids]
        log_probs = [value for answer in self.answers for value in answer.log_probs]
        entropies = [value for answer in self.answers for value in answer.entropies]
        return self.answers[-1]._replace(ids=ids, log_probs=log_probs, entropies=entropies)

    def to_train(self) -> Sample:
        log_probs = self.result().log_probs
        if not log_probs:
            return self.sample
        by_token = np.zeros(len(self.sample.input_ids), np.float32)
        by_token[self.sample.label_places] = log_probs
        return replace(self.sample, token_values={"sampled_log_probs": by_token})


def _as_image(picture: PIL.Image.Image) -> Image:
    file = io.BytesIO()
    picture.convert("RGB").save(file, "PNG", compress_level=1)
    return Image(file.getvalue())
