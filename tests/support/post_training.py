"""Pairs, prompts and rewards for DPO and GRPO, and TRL's trainers on the same."""

import torch
from chats import chat, stock_inputs, stock_model
from datasets import Dataset
from peft import get_peft_model_state_dict
from PIL import Image
from transformers import AutoProcessor

from vl_lightning import GRPO
from vl_lightning.pack import Generated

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


class FixedGRPO(GRPO):
    """Takes its samples from elsewhere, as one on an inference server would."""

    def sample(self, batches, seeds, policy):
        def answers(sample):
            end = int(sample.input_ids[sample.input_ids > 255][-2])  # the <|im_end|> of the user's turn
            drawn = fixed_samples(sample.exchange.question, end, self.generations, self.max_new_tokens)
            return [Generated("", ids[-1] != end, ids) for ids in drawn]

        return [[answers(sample) for _, sample in batch.samples] for batch in batches]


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


def trl_grpo(base, start, questions, folder, steps, rewards, **options):
    from trl import GRPOConfig, GRPOTrainer

    processor = AutoProcessor.from_pretrained(base, padding_side="left")
    end, copies = processor.tokenizer.eos_token_id, options["num_generations"]

    class Fixed(GRPOTrainer):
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
    Fixed(model, rewards, config, _trl_rows(questions, lambda answer: {}), processing_class=processor).train()
    return get_peft_model_state_dict(model)
