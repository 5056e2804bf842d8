"""The sampler: seeds, banned tokens, and samples that end at different times."""

import numpy as np
import pytest
import torch
from chats import chat, stock_inputs, stock_model, write_rows
from runs import trainer
from transformers import AutoProcessor

from vl_lightning import VLDataModule, VLModule
from vl_lightning.batching.packing import Packer
from vl_lightning.model import sampling
from vl_lightning.model.sampling import Request
from vl_lightning.options import Generation

slow = pytest.mark.slow
DECODERS = ["qwen3_vl", pytest.param("qwen3_5", marks=slow), pytest.param("qwen4", marks=slow)]
OFTEN = list(range(0, 256, 5))
"""As end tokens, they give samples of all lengths."""


class Asker:
    def __init__(self, base, rows, folder):
        self.module = VLModule(base, generation={"max_new_tokens": 1})
        self.data = VLDataModule(predict=write_rows(folder / "rows.jsonl", rows), num_workers=0)
        trainer(folder).predict(self.module, self.data)
        self.vocabulary = self.data.encoder.vocabulary

    def pack(self, numbers):
        encoder, dataset = self.data.encoder, self.data.dataset("predict")
        samples = [encoder.to_answer(dataset.sample(number), True, Generation()) for number in numbers]
        media = {item.key: (item.load(), False) for sample in samples for item in sample.media}
        shares = self.data.family.shares_prefixes
        return Packer(encoder.frontend, shares, encoder.head_tokens, False, True).pack(samples, media)

    def ids(self, packs, options, copies=1, seed=0):
        """{row: its samples}"""
        seeds = [[seed + number for number in numbers] for numbers in packs]
        request = Request(self.vocabulary, options, seeds, copies)
        drawn = self.module.network.eval().sample([self.pack(numbers) for numbers in packs], None, request, False)
        groups = zip(sum(packs, []), sum(drawn, []), strict=True)
        return {number: [list(answer.ids) for answer in group] for number, group in groups}


@pytest.mark.parametrize("family", DECODERS)
def test_a_sample_depends_on_its_seed_and_not_on_its_batch(family, models, mixed, tmp_path, monkeypatch):
    asker, options = Asker(models(family), mixed[1], tmp_path), Generation(8, temperature=1.0)
    asker.vocabulary.ends = OFTEN
    together = asker.ids([[0, 1, 2, 3], [4, 5, 6, 7]], options, copies=3)
    assert len({len(ids) for group in together.values() for ids in group}) > 4
    assert all(len({tuple(ids) for ids in group}) > 1 for group in together.values())
    for number in (0, 3, 5):
        assert asker.ids([[number]], options, copies=2)[number] == together[number][:2]
    assert asker.ids([[0]], options, copies=3, seed=100)[0] != together[0]

    monkeypatch.setitem(sampling._TOKENS_BETWEEN_LOOKS, "cpu", 3)  # as on a GPU
    assert asker.ids([[7, 5, 3, 1, 6, 4, 2, 0]], options, copies=3) == together


@pytest.mark.parametrize("family", DECODERS[:2])
def test_greedy_answers_of_all_lengths_equal_stock_and_finished_ones_leave(family, models, mixed, tmp_path):
    rows = [*mixed[1], chat("A long question. " * 20, "x")]
    asker, sizes = Asker(models(family), rows, tmp_path), []
    asker.vocabulary.ends = OFTEN
    asker.module.model.lm_head.register_forward_hook(lambda _, inputs, logits: sizes.append(len(logits)))
    ours = asker.ids([list(range(len(rows)))], Generation(10))
    stock, processor = stock_model(models(family)), AutoProcessor.from_pretrained(models(family))
    for number, row in enumerate(rows):
        inputs, _ = stock_inputs(processor, row, prompt_only=True)
        ids = stock.generate(**inputs, max_new_tokens=10, do_sample=False, eos_token_id=OFTEN)
        assert ours[number] == [ids[0, inputs["input_ids"].shape[1] :].tolist()]
    assert sum(sizes) == sum(len(ids) for [ids] in ours.values()) < len(rows) * len(sizes)


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm"])
def test_no_placeholder_structure_or_spare_token_is_drawn(family, models, mixed, tmp_path):
    asker = Asker(models(family), mixed[1][:1], tmp_path)
    tokenizer, size = asker.vocabulary.tokenizer, asker.module.model.config.text_config.vocab_size
    unwanted = [*asker.data.frontend.vision_ids, *range(len(tokenizer), size)]
    unwanted += tokenizer.convert_tokens_to_ids(["<|im_start|>"])
    tempting = 30 * torch.from_numpy(np.isin(np.arange(size), unwanted))
    asker.module.model.lm_head.register_forward_hook(lambda _, inputs, logits: logits + tempting)
    assert asker.ids([[0]], Generation(1))[0][0][0] in unwanted
    drawn = sum(asker.ids([[0]], Generation(4, temperature=1.0), copies=50)[0], [])
    assert len(set(drawn)) > 20 and not set(drawn) & set(unwanted)
