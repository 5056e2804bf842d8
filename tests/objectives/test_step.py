"""What a step gives to a loss, and what can be built on it without changing it."""

import asyncio
import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from chats import chat, stock_inputs, stock_model, write_rows
from lightning.pytorch import Callback
from peft import get_peft_model_state_dict
from PIL import Image
from post_training import Matching, TwoTurns, matching_loss, pairs_of, vowels
from runs import SGD, distance, fit, history, trainer, weights
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from vl_lightning import DPO, GRPO, SFT, Drawn, Engine, LoRA, Objective, Term, UserError, VLDataModule, VLModule, load
from vl_lightning.model.network import Network


@pytest.fixture(scope="module")
def start(models, mixed, tmp_path_factory):
    root = tmp_path_factory.mktemp("start")
    fit(models(), mixed[0], root, {"lora": LoRA(r=4, alpha=4)}, {"cache_dir": str(root / "cache")})
    return root / "adapter"


def assert_stock_step(root, start, stock, loss):
    loss.backward()
    torch.optim.SGD([parameter for parameter in stock.parameters() if parameter.requires_grad], lr=0.5).step()
    assert distance(weights(root / "adapter"), get_peft_model_state_dict(stock), start=weights(start)) < 1e-4


def final_states(stock, inputs):
    return stock.base_model.model.model(**inputs).last_hidden_state[0]


class Twice(SFT):
    def variants(self, row):
        return [row, row]


def test_two_variants_of_a_row_do_not_double_the_gradient(start, mixed, tmp_path):
    for objective in (SFT(), Twice()):
        fit(start, mixed[0], tmp_path / type(objective).__name__, {"objective": objective})
    assert distance(weights(tmp_path / "Twice/adapter"), weights(tmp_path / "SFT/adapter"), weights(start)) < 1e-4


class Trusting(Objective):
    """Weighs each row by a column: half as the record has it, and half as a named value."""

    columns = ("trust",)

    def variants(self, row):
        return [replace(row, values={"trust": row.columns(self.columns)["trust"]})]

    def loss(self, scored, step):
        of_records = scored.log_probs.new_tensor([row.columns["trust"] for row in scored.pack.rows])
        sums = -scored.by_row(scored.log_probs) * (scored.values("trust") + of_records) / 2
        return {"loss": Term(sums, [row.labels for row in scored.pack.rows], step.labels)}


def test_a_rows_own_column_reaches_the_loss(models, start, mixed, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [row | {"Trust": n} for n, row in enumerate(mixed[1])])
    fit(start, path, tmp_path, {"objective": Trusting()}, accumulate_grad_batches=2)
    stock, processor = stock_model(models(), start, trainable=True), AutoProcessor.from_pretrained(models())
    encoded = [stock_inputs(processor, row) for row in mixed[1]]
    counts = [(labels != -100).sum() for _, labels in encoded]
    sums = [
        stock(**inputs, labels=labels).loss * count for (inputs, labels), count in zip(encoded, counts, strict=True)
    ]
    assert_stock_step(tmp_path, start, stock, sum(n * value for n, value in enumerate(sums)) / sum(counts))


@pytest.mark.parametrize("accumulation", [1, 3])
def test_a_loss_over_the_vectors_of_a_whole_step(accumulation, models, start, mixed, tmp_path):
    fit(start, mixed[0], tmp_path, {"objective": Matching()}, accumulate_grad_batches=accumulation)
    stock, processor = stock_model(models(), start, trainable=True), AutoProcessor.from_pretrained(models())
    again = [row | {"messages": [*row["messages"][:-1], chat("", "Again")["messages"][1]]} for row in mixed[1]]
    sides = [
        torch.stack([final_states(stock, stock_inputs(processor, row)[0])[-1] for row in rows])
        for rows in (mixed[1], again)
    ]
    loss = matching_loss(*sides)
    assert history(tmp_path)[0]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_stock_step(tmp_path, start, stock, loss)


class Scripted(Engine):
    """Answers with a letter that tells the copy, or in a second turn with two fixed ones."""

    def __init__(self, end):
        self.end = end

    async def generate(self, prompt, options, seed, copy):
        await asyncio.sleep(0.01 * (3 - copy))
        return Drawn([50, 55, self.end] if len(prompt.exchange.turns) > 1 else [60 + copy, self.end])

    def update(self, weights):
        pass


def test_an_episode_of_two_turns_trains_on_the_sampled_ids_alone(models, start, mixed, tmp_path):
    processor = AutoProcessor.from_pretrained(models())
    tokenizer = processor.tokenizer
    first = chat("<image>What?", "x", images=mixed[1][0]["images"])
    objective = TwoTurns([vowels], 3, 60, scale_rewards=False, engine=Scripted(tokenizer.eos_token_id))
    fit(start, write_rows(tmp_path / "rows.jsonl", [first]), tmp_path, {"objective": objective})

    stock = stock_model(models(), start, trainable=True)
    sums, rewards, tokens = [], [], 0
    for token in (60, 61, 62):
        answers = [[token], [50, 55]] if token % 3 else [[token]]
        texts = ["<image>What?", tokenizer.decode(answers[0]), "<image>Sure?", tokenizer.decode(answers[-1])]
        Image.new("RGB", (32, 32), (token, 0, 0)).save(tmp_path / "told.png")
        images = [*first["images"], str(tmp_path / "told.png")][: len(answers)]
        inputs, labels = stock_inputs(processor, chat(*texts[: 2 * len(answers)], images=images))
        labels[0, 1:][labels[0, :-1] == tokenizer.eos_token_id] = -100  # the line break after it was not sampled
        count = int((labels != -100).sum())
        tokens += count
        sums.append(-stock(**inputs, labels=labels).loss * count)
        rewards += vowels([labels[labels != -100].tolist()])
    assert tokens == 12 and len(set(rewards)) > 1
    advantages = torch.tensor(rewards) - torch.tensor(rewards).mean()
    assert_stock_step(tmp_path, start, stock, -(advantages * torch.stack(sums)).sum() / tokens)


@pytest.mark.slow
def test_our_engine_plays_two_turns_also_inside_a_running_loop_and_in_validation(start, mixed, tmp_path):
    async def as_in_a_notebook():
        model = {"objective": TwoTurns([vowels], 4, 200, temperature=20.0), "generation": {"max_new_tokens": 3}}
        fit(start, mixed[0], tmp_path, model, {"val": mixed[0]}, callbacks=[packs])

    packs = Packs()
    asyncio.run(as_in_a_notebook())
    [line] = history(tmp_path)
    assert line["train/sampler_gap"] < 1e-4 and "val/reward" in line
    assert any(item.key not in packs.prompt_media for pack in packs.packs for item in pack.media)
    with pytest.raises(UserError, match="Set model.objective.updates to 1"):
        TwoTurns([vowels], updates=2)


class Packs(Callback):
    def __init__(self):
        self.packs = []
        self.prompt_media = set()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.prompt_media |= {item.key for member in batch.group for item in member.pack.media}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.packs.append(batch.pack)


class StockEngine(Engine):
    """Stands for a server: it has nothing but the adapters that it is sent."""

    def __init__(self, base: str, folder: str):
        self.base, self.folder, self.steps = base, folder, []

    def update(self, weights):
        self.steps.append(weights.step)
        weights.save(f"{self.folder}/{weights.step}")
        self.model = stock_model(self.base, f"{self.folder}/{weights.step}")

    async def generate(self, prompt, options, seed, copy):
        ids = [40 + (seed + 7 * copy * place) % 50 for place in range(1, options.max_new_tokens + 1)]
        with torch.no_grad():
            logits = self.model(torch.tensor([[*prompt.input_ids, *ids]])).logits[0, -len(ids) - 1 : -1]
        return Drawn(ids, (logits / options.temperature).log_softmax(dim=1)[range(len(ids)), ids].tolist())


def test_an_engine_is_given_each_steps_weights_and_is_no_part_of_the_run(models, start, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [chat(f"Say {number}", "x") for number in range(3)])
    engine = StockEngine(str(models()), str(tmp_path / "sent"))
    fit(start, path, tmp_path, {"objective": GRPO([vowels], 4, 5, 0.7, engine=engine)}, max_steps=3)
    assert engine.steps == [0, 1, 2] and all(line["train/sampler_gap"] < 1e-4 for line in history(tmp_path))
    assert distance(weights(tmp_path / "sent/2"), weights(tmp_path / "sent/1")) > 1e-2
    assert "engine" not in (tmp_path / "adapter/vl_lightning.json").read_text()
    with pytest.raises(UserError, match="Scripted gave 2 tokens, where 1 to 1 were asked for"):
        fit(start, path, tmp_path / "other", {"objective": GRPO([vowels], 2, 1, engine=Scripted(0))})


def test_empty_packs_get_no_pass(start, mixed, tmp_path, monkeypatch):
    passes, forward = [], Network.forward
    monkeypatch.setattr(Network, "forward", lambda self, **kwargs: passes.append(1) or forward(self, **kwargs))
    path = write_rows(tmp_path / "rows.jsonl", mixed[1][:2])
    fit(start, path, tmp_path / "sft", accumulate_grad_batches=7)
    assert len(passes) == 2
    passes.clear()
    packs = Packs()
    fit(
        start,
        path,
        tmp_path / "grpo",
        {"objective": GRPO([vowels], 2, 4, beta=0.1)},
        callbacks=[packs],
        accumulate_grad_batches=7,
    )
    assert len(packs.packs) == 7 and len(passes) == 2 * sum(bool(pack.rows) for pack in packs.packs) < 7


class Reads(VLModule):
    """Keeps every final state, and runs the stock model in the middle of a pack's pass."""

    def terms(self, batch, outputs):
        self.seen = batch.pack, outputs.hidden.detach()
        self.model(input_ids=batch.pack.input_ids.new_tensor([[40, 41, 42]]))
        again = self.network(pack=batch.pack, with_hidden=False).log_probs
        torch.testing.assert_close(again, outputs.log_probs, atol=1e-4, rtol=0)
        self.model(input_ids=batch.pack.input_ids.new_tensor([[40, 41]]))
        return super().terms(batch, outputs._replace(log_probs=(again + outputs.log_probs) / 2))


def test_a_subclass_reads_stocks_states_and_may_run_the_model_again(models, start, mixed, tmp_path):
    module = Reads(str(start), activation_checkpointing=True, **SGD)
    trainer(tmp_path / "reads", max_steps=1).fit(module, VLDataModule(mixed[0], num_workers=0))
    pack, hidden = module.seen
    stock, processor = stock_model(models(), start), AutoProcessor.from_pretrained(models())
    for row, places in zip(pack.rows, pack.visibility.rows(), strict=True):
        expected = final_states(stock, stock_inputs(processor, mixed[1][row.number])[0])
        torch.testing.assert_close(hidden[places], expected, atol=1e-4, rtol=1e-4)
    fit(start, mixed[0], tmp_path / "plain")
    assert distance(weights(tmp_path / "reads/adapter"), weights(tmp_path / "plain/adapter"), weights(start)) < 1e-4


def test_dpo_starts_at_ln_2_on_an_adapter_with_dropout(models, mixed, tmp_path, capsys):
    fit(models(), mixed[0], tmp_path / "sft", {"lora": LoRA(r=4, dropout=0.5)}, max_steps=2)
    path = write_rows(tmp_path / "pairs.jsonl", pairs_of(mixed[1]))
    fit(tmp_path / "sft/adapter", path, tmp_path, {"objective": DPO(beta=1.0)})
    assert history(tmp_path)[0]["train/loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert "dropout is off" in capsys.readouterr().out
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["lora_dropout"] == 0.5


def test_rows_beyond_a_sliding_window_are_refused(models, tmp_path):
    base = tmp_path / "base"
    shutil.copytree(models("smolvlm"), base, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((base / "config.json").read_text())
    config["text_config"] |= {"model_type": "mistral", "sliding_window": 64}
    (base / "config.json").write_text(json.dumps(config))
    AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(base)).save_pretrained(base)
    fit(base, write_rows(tmp_path / "short.jsonl", [chat("Hi", "Yes")]), tmp_path / "short")
    with pytest.raises(UserError, match="A row of data.train has .* sliding window of 64"):
        fit(base, write_rows(tmp_path / "long.jsonl", [chat("Hi " * 40, "Yes")]), tmp_path / "long")
    with pytest.raises(UserError, match="sliding window of 64"):
        load(tmp_path / "short").ask("Hi", max_new_tokens=64)


def test_smolvlm_samples_with_new_tokens(models, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [chat("Say it", "x")])
    tokens = [f"<mine{number}>" for number in range(200)]
    fit(models("smolvlm"), path, tmp_path, {"new_tokens": tokens, "objective": GRPO([vowels], 4, 8, beta=0.1)})
    assert history(tmp_path)[0]["train/sampler_gap"] < 1e-4
    assert "<mine" in load(tmp_path).ask("Say it", temperature=50.0, repetition_penalty=1.1, max_new_tokens=30)
