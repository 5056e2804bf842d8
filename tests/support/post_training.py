"""Pairs, prompts and rewards for DPO and GRPO, and TRL's trainers on the same."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from chats import chat, stock_inputs, stock_model
from datasets import Dataset
from peft import get_peft_model_state_dict
from PIL import Image
from transformers import AutoProcessor

from vl_lightning import GRPO, Drawn, Engine, Objective, Rollouts, Term

TRL = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0, "use_cpu": True}
TRL |= {
    "bf16": False,
    "gradient_checkpointing": False,
    "report_to": "none",
    "save_strategy": "no",
    "disable_tqdm": True,
}


def pairs_of(rows):
    """ms-swift's layout."""
    return [row | {"rejected_response": "Not so" + "!" * number} for number, row in enumerate(rows)]


def thumbs_of(rows):
    """ms-swift's layout."""
    return [row | {"label": number % 3 > 0} for number, row in enumerate(rows)]


def picture_questions(rows):
    """(question, image path, answer), which TRL can take."""
    paths = [rows[0]["images"][0], *rows[4]["images"]]
    return [(f"What is number {n}?", paths[n % 3], f"It is {'a ' * n}picture.") for n in range(4)]


def row_log_prob(model, processor, row):
    """Of the row's last answer, and its length."""
    inputs, labels = stock_inputs(processor, row)
    labels[0, : len(stock_inputs(processor, row, prompt_only=True)[0]["input_ids"][0])] = -100
    count = int((labels != -100).sum())
    return -model(**inputs, labels=labels).loss * count, count


def rejected_side(pair):
    texts = [message["content"] for message in pair["messages"]]
    media = {kind: pair.get(f"rejected_{kind}", pair[kind]) for kind in ("images", "videos") if kind in pair}
    return chat(*texts[:-1], pair.get("rejected_response", texts[-1]), **media)


def vowels(completion_ids, **columns):
    """Varies from sample to sample, whatever the text decodes to."""
    return [sum(token % 5 == 0 for token in ids) / 3 for ids in completion_ids]


def sometimes(completion_ids, **columns):
    return [None if ids[0] % 3 == 0 else float(ids[0] % 2) for ids in completion_ids]


def fixed_samples(question, end, copies, longest):
    """By the question's number: the last one's are all alike, and the others have a cut one."""
    number = int(question.rstrip("?")[-1])
    lengths = [2] * copies if number == 3 else [longest, *(1 + (number + copy) % 4 for copy in range(1, copies))]
    ids = [
        [40 + (7 * number + 3 * copy * (number != 3) + 5 * at) % 53 for at in range(n)]
        for copy, n in enumerate(lengths)
    ]
    return [own if len(own) == longest else [*own, end] for own in ids]


class Fixed(Engine):
    """Takes its samples from elsewhere, as one on an inference server would."""

    def __init__(self, copies: int = 4):
        self.copies = copies

    async def generate(self, prompt, options, seed, copy):
        end = int(prompt.input_ids[prompt.input_ids > 255][-2])  # the <|im_end|> of the user's turn
        return Drawn(fixed_samples(prompt.exchange.question, end, self.copies, options.max_new_tokens)[copy])

    def update(self, weights):
        pass


class SecondThought(Rollouts):
    """Some episodes get a picture and a second turn, so ranks differ in both."""

    async def play(self, episode):
        first = await episode.answer()
        if first.ids[0] % 3 and episode.tell(Image.new("RGB", (32, 32), (first.ids[0] % 256, 0, 0)), "Sure?"):
            await episode.answer()


class TwoTurns(GRPO):
    rollouts_class = SecondThought


class Matching(Objective):
    """Each row's vector is to find its variant's among those of the whole step, on all ranks."""

    def variants(self, row):
        return [row, replace(row, turns=(*row.turns[:-1], replace(row.turns[-1], parts=("Again",))))]

    def prepare(self, batches, policy):
        here = {}
        for scored in policy.scored(batches):
            for row, vector in zip(scored.pack.rows, scored.vectors.tolist(), strict=True):
                here[row.number, row.variant] = vector
        everywhere = {key: vector for of_rank in policy.from_every_rank(here) for key, vector in of_rank.items()}
        for batch in batches:
            batch.pack.extras["step"] = dict(sorted(everywhere.items()))

    def loss(self, scored, step):
        others = scored.pack.extras["step"]
        places = [list(others).index((row.number, row.variant)) for row in scored.pack.rows]
        vectors = scored.vectors.new_tensor(list(others.values()))
        vectors = vectors.index_copy(0, torch.tensor(places, dtype=torch.long), scored.vectors)
        whole = matching_loss(vectors[::2], vectors[1::2])
        # Each row reports the whole loss, and the pack's rows together carry its gradient once.
        sums = whole.detach() + (whole - whole.detach()) * step.rows / max(len(places), 1)
        return {"loss": Term(sums.expand(len(places)), [1] * len(places), step.rows)}


def matching_loss(first, second):
    cosines = F.normalize(first) @ F.normalize(second).T
    return F.cross_entropy(cosines / 0.2, torch.arange(len(first)))


def _trl_rows(questions, extra):
    return Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": question}], "images": [Image.open(path).convert("RGB")]}
            | extra(answer)
            for question, path, answer in questions
        ]
    )


def trl_dpo(base, start, questions, folder, steps, **options):
    from trl import DPOConfig, DPOTrainer

    def sides(answer):
        texts = {"chosen": answer, "rejected": answer[:5].upper()}
        return {side: [{"role": "assistant", "content": text}] for side, text in texts.items()}

    config = DPOConfig(
        str(folder), per_device_train_batch_size=len(questions), max_steps=steps, max_length=None, **TRL | options
    )
    model, processor = stock_model(base, start, trainable=True), AutoProcessor.from_pretrained(base)
    DPOTrainer(model, args=config, train_dataset=_trl_rows(questions, sides), processing_class=processor).train()
    return get_peft_model_state_dict(model)


def trl_kto(base, start, questions, labels, folder, steps, **options):
    from trl import KTOConfig, KTOTrainer

    marks = iter(labels)

    def marked(answer):
        return {"completion": [{"role": "assistant", "content": answer}], "label": next(marks)}

    sizes = {"per_device_train_batch_size": len(questions), "max_length": None, "pad_to_multiple_of": None}
    config = KTOConfig(str(folder), max_steps=steps, **sizes | TRL | options)
    model, processor = stock_model(base, start, trainable=True), AutoProcessor.from_pretrained(base)
    KTOTrainer(model, args=config, train_dataset=_trl_rows(questions, marked), processing_class=processor).train()
    return get_peft_model_state_dict(model)


def trl_grpo(base, start, questions, folder, steps, rewards, **options):
    from trl import GRPOConfig, GRPOTrainer

    processor = AutoProcessor.from_pretrained(base, padding_side="left")
    end, copies = processor.tokenizer.eos_token_id, options["num_generations"]

    class FixedTrainer(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            asked = [processor.tokenizer.decode(ids).partition("?")[0] for ids in prompt_ids[::copies]]
            drawn = [
                ids for text in asked for ids in fixed_samples(text, end, copies, options["max_completion_length"])
            ]
            return drawn, *[None] * (len(super()._generate_single_turn(prompt_ids, *args, **kwargs)) - 1)

    config = GRPOConfig(
        str(folder), per_device_train_batch_size=len(questions) * copies, max_steps=steps, **TRL | options
    )
    model = stock_model(base, start, trainable=True)
    torch.manual_seed(0)
    FixedTrainer(model, rewards, config, _trl_rows(questions, lambda answer: {}), processing_class=processor).train()
    return get_peft_model_state_dict(model)
