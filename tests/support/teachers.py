"""Teachers for `Distill`, and the plain computation of its loss: whole logits, one unpadded row at a time."""

from functools import cache

import torch
from chats import stock_inputs, stock_model
from lightning.pytorch import Callback
from peft import PeftModel, get_peft_model_state_dict
from post_training import TRL, _trl_rows
from runs import fit
from tiny import template
from transformers import AutoModelForImageTextToText, AutoProcessor

from vl_lightning import LoRA
from vl_lightning.families.qwen.small import make_model


@cache
def large_model(root, model_type="qwen3_vl", chat="qwen3_vl", more_rows=0):
    """Wider than a student, and with `more_rows` spare rows in its matrices."""
    folder = root / f"large-{model_type}-{chat}-{more_rows}"
    make_model(folder, model_type, width=64, layers=2, initializer_range=0.15, chat_template=template(chat), seed=1)
    if more_rows:
        model = AutoModelForImageTextToText.from_pretrained(folder)
        model.resize_token_embeddings(model.config.text_config.vocab_size + more_rows, mean_resizing=False)
        model.save_pretrained(folder)
    return folder


def tuned(base, rows, root, data=(), **model):
    """A run of one large step."""
    settings = {"lora": LoRA(r=4, alpha=4)} | model
    fit(base, rows, root, settings, {"cache_dir": str(root.parent / "cache")} | dict(data))
    return root


class Samples(Callback):
    """The ids that each step has drawn, by question."""

    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx % trainer.accumulate_grad_batches == 0:
            self.steps.append({})
        self.steps[-1] |= {sample.number: sample.input_ids[sample.label_places].tolist() for sample in batch.samples}


def stock_adapter(base, adapter, trainable=False):
    """On matrices that have room for its new tokens."""
    model = stock_model(base)
    tokens = len(AutoProcessor.from_pretrained(adapter).tokenizer)
    if tokens > model.config.text_config.vocab_size:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    return PeftModel.from_pretrained(model, adapter, is_trainable=trainable)


def answer_logits(model, processor, row, drawn=None):
    """Of the row's labels, or of the ids `drawn` after its prompt; and those ids."""
    inputs, labels = stock_inputs(processor, row, prompt_only=drawn is not None)
    if drawn is not None:
        ids = torch.tensor([drawn])
        added = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": torch.zeros_like(ids)}
        inputs |= {name: torch.cat([inputs[name], more], dim=1) for name, more in added.items() if name in inputs}
        labels = torch.cat([labels, ids], dim=1)
    is_label = labels[0, 1:] != -100
    return model(**inputs, use_cache=False).logits[0, :-1][is_label], labels[0, 1:][is_label]


def divergences(student, teacher, beta=0.0, temperature=1.0):
    ids = min(student.shape[1], teacher.shape[1])
    q, p = ((logits[:, :ids].double() / temperature).softmax(dim=1) for logits in (student, teacher))

    def kl(first, second):
        return (first * (first / second).log()).sum(dim=1)

    if beta in (0, 1):
        return kl(q, p) if beta else kl(p, q)
    mixture = beta * p + (1 - beta) * q
    return beta * kl(p, mixture) + (1 - beta) * kl(q, mixture)


def plain_step(base, start, teacher, processor, rows, shown=None, drawn=None, sft_weight=0.0, **options):
    """The loss, and the weights after one SGD step. `teacher` reads the rows `shown` with its `processor`."""
    student = stock_adapter(base, start, trainable=True)
    of_student = AutoProcessor.from_pretrained(start)
    losses = []
    for row, its_row, ids in zip(rows, shown or rows, drawn or [None] * len(rows), strict=True):
        logits, labels = answer_logits(student, of_student, row, ids)
        with torch.no_grad():
            of_teacher = answer_logits(teacher, processor, its_row, ids)[0][-len(labels) :]
        supervised = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        losses.append(divergences(logits, of_teacher, **options) + sft_weight * supervised)
    loss = torch.cat(losses).mean()
    loss.backward()
    torch.optim.SGD([parameter for parameter in student.parameters() if parameter.requires_grad], lr=0.5).step()
    return loss.item(), get_peft_model_state_dict(student, save_embedding_layers=False)


def trl_distill(base, start, teacher, questions, folder, steps, **options):
    """`steps` has each step's samples, by the question's number."""
    from trl import DistillationConfig, DistillationTrainer

    processor = AutoProcessor.from_pretrained(base, padding_side="left")

    class FixedTrainer(DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            numbers = [int(processor.tokenizer.decode(ids).partition("?")[0][-1]) for ids in prompt_ids]
            return [steps[self.state.global_step][number] for number in numbers]

    sizes = {"per_device_train_batch_size": len(questions), "max_steps": len(steps), "logging_steps": 1}
    model = stock_model(base, start, trainable=True)
    config = DistillationConfig(str(folder), **sizes | TRL | options)
    trainer = FixedTrainer(model, teacher, config, _trl_rows(questions, lambda answer: {}), processing_class=processor)
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line], get_peft_model_state_dict(model)
