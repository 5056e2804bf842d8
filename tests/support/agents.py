"""Environments, tools and scripted engines, and the plain computation on their episodes."""

import json

import numpy as np
import torch
from chats import stock_model
from datasets import Dataset
from media_files import noise
from peft import get_peft_model_state_dict
from PIL import Image
from post_training import TRL
from transformers import AutoProcessor

from vl_lightning import Drawn, Engine, Environment
from vl_lightning.data.vocabulary import Vocabulary


def with_short_turns(monkeypatch):
    """Random weights seldom end a turn, so a fifth of the vocabulary does."""
    made = Vocabulary.__init__

    def with_more_ends(self, *arguments):
        made(self, *arguments)
        self.ends += list(range(100, 256, 3))

    monkeypatch.setattr(Vocabulary, "__init__", with_more_ends)


def picture(number):
    """Of several shapes."""
    return Image.fromarray(noise(32 * (1 + number % 3), 64, 10 + number % 5))


class Corridor(Environment):
    """What it shows, pays and when it ends all follow from the action's text, so episodes differ in each."""

    def reset(self, **columns):
        return [picture(self.random.randrange(9)), "Go."]

    def step(self, action):
        number = sum(action.encode())
        shown = [picture(number), "And?"] if number % 3 else "Dark."
        return shown, number % 7 / 7, number % 5 == 0


class Lake:
    """Written for TRL."""

    def reset(self, level, **kwargs):
        self.place = level
        return [{"type": "image", "image": picture(level)}, {"type": "text", "text": " Reach 5."}]

    def move(self, by: int, loud: bool = False) -> list:
        """Moves along the lake.

        Args:
            by: How far.
            loud: Whether to shout.
        """
        if by < 0:
            raise ValueError("Only forward.")
        self.place += by
        return [{"type": "image", "image": picture(self.place)}, {"type": "text", "text": "Here!" if loud else "Here."}]

    def get_reward(self):
        return -abs(self.place - 5) / 2


async def weather(city: str) -> dict:
    """Tells the weather.

    Args:
        city: Where.
    """
    return {"city": city, "sky": "clear"}


def call(name, tagged=False, **arguments):
    if not tagged:
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def lake_scripts(tagged):
    """For four copies."""
    return [
        [call("move", tagged, by=2), call("move", tagged, by=1, loud=True), "There."],
        ["No."],
        [call("move", tagged, by=-1), call("weather", tagged, city="12"), call("swim", tagged), "Hm."],
        ["Two.\n" + call("move", tagged, by=1) + "\n" + call("move", tagged, by=3), "Done."],
    ]


class Script(Engine):
    """Each copy has its texts, a turn after another."""

    def __init__(self, scripts):
        self.scripts = scripts
        self.prompts = []

    def start(self, setup):
        self.tokenizer = setup.encoder.chat.tokenizer
        self.end = setup.encoder.vocabulary.ends[0]

    def update(self, weights):
        pass

    async def generate(self, prompt, options, seed, copy):
        self.prompts.append(prompt)
        said = [turn.parts[0] for turn in prompt.exchange.turns if turn.role == "assistant"]
        script = next(texts for texts in self.scripts if texts[: len(said)] == said) if said else self.scripts[copy]
        ids = [*self.tokenizer.encode(script[len(said)], add_special_tokens=False), self.end]
        return Drawn(ids[: options.max_new_tokens])


def plain_step(model, processor, groups, lr=0.5):
    """One SGD step on [(ids, the places of the sampled ones, PIL images, reward)] for each group, a row at a time."""
    tokens = sum(len(places) for group in groups for _, places, _, _ in group)
    for group in groups:
        rewards = np.array([reward for *_, reward in group])
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
        for (ids, places, images, _), advantage in zip(group, advantages, strict=True):
            ids = torch.tensor(ids)[None]
            inputs = dict(processor.image_processor(images, return_tensors="pt")) if images else {}
            types = (ids == model.config.image_token_id).long()
            logits = model(input_ids=ids, mm_token_type_ids=types, use_cache=False, **inputs).logits[0]
            log_probs = logits[places - 1].log_softmax(dim=-1).gather(1, ids[0, places, None])
            (-advantage * log_probs.sum() / tokens).backward()
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=lr)
    optimizer.step()
    optimizer.zero_grad()
    return get_peft_model_state_dict(model, save_embedding_layers=False)


def trl_agent(base, start, rows, scripts, folder, steps, rewards, **trainer):
    from trl import GRPOConfig, GRPOTrainer

    processor = AutoProcessor.from_pretrained(base, padding_side="left")
    tokenizer = processor.tokenizer

    class Scripted(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            drawn = []
            for place, ids in enumerate(prompt_ids):
                turns = tokenizer.decode(ids).split("<|im_start|>assistant\n")[1:-1]
                said = [turn.partition("<|im_end|>")[0].rpartition("</think>\n\n")[2] for turn in turns]
                matching = (texts for texts in scripts if texts[: len(said)] == said)
                script = next(matching) if said else scripts[place % len(scripts)]
                drawn.append([*tokenizer.encode(script[len(said)]), tokenizer.eos_token_id])
            return drawn, None, None

    sizes = {"per_device_train_batch_size": len(rows) * len(scripts), "num_generations": len(scripts)}
    flags = {"max_completion_length": 2000, "chat_template_kwargs": {"enable_thinking": False}}
    config = GRPOConfig(str(folder), max_steps=steps, **sizes | flags | TRL)
    model = stock_model(base, start, trainable=True)
    Scripted(model, rewards, config, Dataset.from_list(rows), processing_class=processor, **trainer).train()
    return get_peft_model_state_dict(model)
