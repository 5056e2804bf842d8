"""The sampler: seeds, banned tokens, and samples that end at different times."""

import re

import numpy as np
import pytest
import torch
from chats import chat, stock_inputs, stock_model, write_rows
from runs import trainer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoProcessor

from vl_lightning import LoRA, UserError, VLDataModule, VLModule, load
from vl_lightning.batching.packing import Packer
from vl_lightning.families.backbone import Backbone
from vl_lightning.families.token_layers import Projection
from vl_lightning.model import sampling, token_step
from vl_lightning.model.paged import PagedDecoder
from vl_lightning.model.pages import PAGE, Pool
from vl_lightning.model.sampling import Request
from vl_lightning.options import Generation

slow = pytest.mark.slow
DECODERS = ["qwen3_vl", pytest.param("qwen3_5", marks=slow), pytest.param("qwen4", marks=slow)]
PAGED = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "idefics3"]
OFTEN = list(range(0, 256, 5))
"""As end tokens, they give samples of all lengths."""


class Asker:
    def __init__(self, base, rows, folder, **model):
        self.module = VLModule(base, generation={"max_new_tokens": 1}, **model)
        self.data = VLDataModule(predict=write_rows(folder / "rows.jsonl", rows), num_workers=0)
        trainer(folder).predict(self.module, self.data)
        generator = torch.Generator().manual_seed(0)
        for name, parameter in self.module.model.named_parameters() if model else ():
            if "lora_B" in name:
                parameter.data = 0.05 * torch.randn(parameter.shape, generator=generator)
        self.vocabulary = self.data.encoder.vocabulary

    def pack(self, numbers):
        encoder, dataset = self.data.encoder, self.data.dataset("predict")
        samples = [encoder.to_answer(dataset.sample(number), True, Generation()) for number in numbers]
        media = {item.key: (item.load(), False) for sample in samples for item in sample.media}
        shares = self.data.family.shares_prefixes
        return Packer(encoder.frontend, shares, encoder.head_tokens, False, True).pack(samples, media)

    def ids(self, packs, options, copies=1, seed=0, field="ids"):
        """{row: its samples}"""
        seeds = [[seed + number for number in numbers] for numbers in packs]
        request = Request(self.vocabulary, options, seeds, copies)
        drawn = self.module.network.eval().sample([self.pack(numbers) for numbers in packs], None, request, False)
        groups = zip(sum(packs, []), sum(drawn, []), strict=True)
        return {number: [list(getattr(answer, field)) for answer in group] for number, group in groups}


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
    assert sum(sizes) < 1.5 * sum(len(ids) for [ids] in ours.values()) and sum(sizes) < len(rows) * len(sizes)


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


def flat(groups):
    return [value for group in groups.values() for values in group for value in values]


@pytest.mark.parametrize("family", [pytest.param(name, marks=[slow] * (name != "qwen3_vl")) for name in PAGED])
def test_merged_and_unmerged_layers_give_the_stock_ones_samples_and_change_no_weight(
    family, models, mixed_for, tmp_path, monkeypatch
):
    asker = Asker(models(family), mixed_for(family)[1][:3], tmp_path, lora=LoRA(r=2))
    asker.vocabulary.ends = [0]
    before = {name: value.clone() for name, value in asker.module.model.state_dict().items()}
    monkeypatch.setitem(token_step._STEPS_BEFORE_MERGING, "cpu", 3)
    ours = asker.ids([[0, 1, 2]], Generation(7, 1.0), copies=2, field="log_probs")
    assert all(torch.equal(value, before[name]) for name, value in asker.module.model.state_dict().items())
    assert asker.module.network.backbone.token_layers(torch.float32)
    monkeypatch.setattr(Backbone, "token_layers", lambda *_: None)
    stock = asker.ids([[0, 1, 2]], Generation(7, 1.0), copies=2, field="log_probs")
    assert flat(ours) == pytest.approx(flat(stock), abs=2e-4)


def test_a_small_update_outlasts_merging_in_bf16():
    generator = torch.Generator().manual_seed(0)
    weight = (0.02 * torch.randn(256, 256, generator=generator)).bfloat16()
    down, up = 0.03 * torch.randn(4, 256, generator=generator), 2e-4 * torch.randn(256, 4, generator=generator)
    update = up @ down

    def kept(merged):
        return float(((merged.float() - weight.float()) * update).sum() / update.square().sum())

    assert kept((weight + update).bfloat16()) < 0.6
    assert kept(Projection([weight], None, down, up).merged(torch.bfloat16).weights[0]) == pytest.approx(1, abs=0.05)
    assert torch.equal(Projection([weight], None, down, up * 0).merged(torch.bfloat16).weights[0], weight)


@pytest.mark.parametrize("family", DECODERS[:2])
def test_few_slots_and_pages_change_no_sample(family, models, mixed, tmp_path, monkeypatch):
    """Samples wait for a slot, and some must give up their pages and begin again."""
    asker, options = Asker(models(family), mixed[1][:2], tmp_path), Generation(70, 1.0, repetition_penalty=1.2)
    seated, arrange = [], PagedDecoder.arrange

    def noted(self, steps):
        drafts = arrange(self, steps)
        seated.append([len(draft.ids) for draft in drafts if draft])
        assert self._pool.used <= 7 and len(seated[-1]) <= 3
        return drafts

    for ends in (OFTEN, []):
        asker.vocabulary.ends = ends
        roomy = asker.ids([[0], [1]], options, copies=2 + len(ends[:1]))
        seated.clear()
        with monkeypatch.context() as patch:
            patch.setattr(PagedDecoder, "arrange", noted)
            patch.setattr(sampling, "_limits", lambda *_: (3, 7))
            assert asker.ids([[0], [1]], options, copies=2 + len(ends[:1])) == roomy
        if ends:
            assert any(1 in lengths and max(lengths) > 1 for lengths in seated)  # one came while others grew
    assert sum(lengths.count(1) for lengths in seated) > 4  # one of the four began twice


@pytest.mark.parametrize("between_looks", [1, 5])
def test_the_repetition_penalty_is_stocks(between_looks, models, mixed, tmp_path, monkeypatch):
    monkeypatch.setitem(sampling._TOKENS_BETWEEN_LOOKS, "cpu", between_looks)
    asker, row = Asker(models(), mixed[1][:1], tmp_path), mixed[1][0]
    asker.vocabulary.ends = []
    [ours] = asker.ids([[0]], Generation(30, repetition_penalty=3.0))[0]
    inputs, _ = stock_inputs(AutoProcessor.from_pretrained(models()), row, prompt_only=True)
    options = {"max_new_tokens": 30, "do_sample": False, "eos_token_id": 10**6, "repetition_penalty": 3.0}
    assert ours == stock_model(models()).generate(**inputs, **options)[0, -30:].tolist()


def test_the_cache_holds_a_groups_prompt_once_and_follows_the_sampled_tokens(models, tmp_path, monkeypatch):
    asker, sizes = Asker(models(), [chat("A long question. " * 40, "x")], tmp_path), []
    asker.vocabulary.ends = OFTEN
    resize = Pool.resize
    monkeypatch.setattr(Pool, "resize", lambda self, further: resize(self, further) or sizes.append(self.size))
    [group] = asker.ids([[0]], Generation(100_000, 1.0), copies=8).values()
    prompt_pages = -(-len(asker.pack([0]).prompts.input_ids) // PAGE)
    assert prompt_pages > 8 and max(map(len, group)) < PAGE
    assert prompt_pages < max(sizes) <= 1.25 * (1 + prompt_pages + 8)


class Recording(TorchDispatchMode):
    """As a CUDA graph: it replays the operators on the very tensors that they had, and runs none of our Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert "local_scalar" not in str(function)
        self.calls.append((function, args, kwargs or {}, result := function(*args, **kwargs or {})))
        return result

    def replay(self):
        for function, args, kwargs, results in self.calls:
            for old, new in zip(tree_leaves(results), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.mark.parametrize("family", DECODERS[:2])
def test_a_recorded_step_is_replayed_and_a_wrong_one_is_dropped(family, models, mixed, tmp_path, monkeypatch, caplog):
    asker, options = Asker(models(family), mixed[1][:3], tmp_path, lora=LoRA(r=2)), Generation(70, 1.0)
    asker.vocabulary.ends = [0, 1, 2]
    eager, recordings = asker.ids([[0, 1, 2]], options, copies=2), []

    def record(step, tried):
        def recorded():
            with recording:
                results.append(step())
            return results[0]

        recordings.append(recording := Recording())
        results = []
        tried(recorded)
        return lambda: recording.replay() or results[0]

    monkeypatch.setitem(sampling._TOKENS_BETWEEN_LOOKS, "cpu", 8)
    monkeypatch.setattr(token_step, "can_record", lambda device: True)
    monkeypatch.setattr(token_step, "record", record)
    assert asker.ids([[0, 1, 2]], options, copies=2) == eager
    assert 0 < len(recordings) < 8 and asker.module.network.speedups.errors["graph"] < 1e-6

    monkeypatch.setattr(token_step, "record", lambda step, tried: lambda: 1.1 * step())
    assert asker.ids([[0, 1, 2]], options, copies=2) == eager
    assert caplog.text.count("without its graph step: its results differ") == 1


@slow
@pytest.mark.release
def test_the_compiled_step_gives_the_same_samples(models, mixed, tmp_path, monkeypatch):
    asker = Asker(models(), mixed[1][:2], tmp_path, lora=LoRA(r=2))
    monkeypatch.setitem(token_step._STEPS_BEFORE_MERGING, "cpu", 0)
    eager = asker.ids([[0, 1]], Generation(5, 1.0), copies=2, field="log_probs")
    asker.module.network.speedups.compile = True
    compiled = asker.ids([[0, 1]], Generation(5, 1.0), copies=2, field="log_probs")
    assert flat(compiled) == pytest.approx(flat(eager), abs=1e-4)
    assert asker.module.network.speedups.errors["compiled"] < 1e-4


def test_stop_strings_and_several_answers(models, tmp_path):
    def line(name, **generation):
        module = VLModule(models(), generation={"max_new_tokens": 30, "temperature": 1.0} | generation)
        batches = trainer(tmp_path / name).predict(module, VLDataModule(predict=[chat("Hi", "x")], num_workers=0))
        return batches[0][0]

    whole = line("whole")
    stop = re.search(r"(?<=.{3})[!-~]{2}", whole["prediction"])[0]
    stopped = line("stopped", stop=["never", stop])
    assert stopped["prediction"] == whole["prediction"].partition(stop)[0] and "truncated" not in stopped
    several = line("several", answers=3)
    others = [other["prediction"] for other in several["other_predictions"]]
    assert several["prediction"] == whole["prediction"] and len({whole["prediction"], *others}) == 3
    asked = load(models()).predict({"question": "Hi"}, answers=2, temperature=1.0, max_new_tokens=2)
    assert len(asked["other_predictions"]) == 1
    with pytest.raises(UserError, match="needs a temperature"):
        Generation(answers=2)
