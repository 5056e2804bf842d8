"""Training with Contrastive: its gradient, what it computes, and its scores."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import runs
import strategy_runs
import torch
from chats import stock_model, write_rows
from lightning.pytorch import Callback
from matches import documents_of, matches_of, positives_of, stock_matching_loss, stock_vector
from peft import get_peft_model_state_dict
from runs import distance, fit, history, weights
from transformers import AutoProcessor

from vl_lightning import Checkpointer, Contrastive, LoRA, UserError, VLDataModule, VLModule, load
from vl_lightning.batching.items import owners_of
from vl_lightning.data.sample import Item
from vl_lightning.metrics.retrieval import Search, rankings
from vl_lightning.report import write_report
from vl_lightning.strategies.placement import from_every_rank

slow = pytest.mark.slow
release = pytest.mark.release
SYSTEM = "Find it."
MODEL = {"lora": LoRA(r=3, alpha=3, dropout=0.3), "optimizer": {"name": "sgd", "lr": 0.01}}


@pytest.fixture(scope="module")
def rows(mixed):
    return matches_of(mixed[1])


@pytest.fixture(scope="module")
def path(rows, tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("matches") / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def start(models, path, tmp_path_factory):
    """A run of one step, after which LoRA's B is not zero."""
    root = tmp_path_factory.mktemp("start")
    lora = LoRA(r=3, alpha=3, dropout=0.3, parts=["language", "vision"])
    model = MODEL | {"objective": Contrastive(sizes=[32, 8]), "lora": lora}
    fit(models(), path, root, model, {"val": path, "system": SYSTEM, "global_batch_size": 5}, max_steps=2)
    return root


class Packs(Callback):
    def __init__(self):
        self.items = []
        self.tokens = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.items += [sample.item for sample in batch.samples]
        self.tokens.append(len(batch.pack.input_ids))


class NoDocumentTwice(Packs):
    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        super().on_train_batch_end(trainer, module, outputs, batch, batch_idx)
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0:
            items = [item for of_rank in from_every_rank(self.items) for item in of_rank]
            wanted = {document.key for item in items for document in item.documents}
            assert wanted and sorted(item.key for item in items if not item.is_query) == sorted(wanted)
            self.items = []


def stepped(model, lr=0.01):
    torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=lr).step()
    return get_peft_model_state_dict(model, save_embedding_layers=False)


@slow
@pytest.mark.parametrize(
    ("options", "plain", "data", "accumulation"),
    [
        ({}, {}, {}, 3),
        (
            {"temperature": 0.1, "margin": 0.02, "sizes": [32, 8], "size_weights": [1, 0.5]},
            {"temperature": 0.1, "margin": 0.02, "sizes": [(32, 1), (8, 0.5)]},
            {"max_pack_tokens": 200},
            1,
        ),
    ],
)
def test_a_step_is_the_plain_one_with_each_document_once(
    options, plain, data, accumulation, models, rows, path, start, tmp_path
):
    packs = Packs()
    model = {"objective": Contrastive(**options), "optimizer": MODEL["optimizer"]}
    more = {"accumulate_grad_batches": accumulation, "callbacks": [packs], "enable_checkpointing": False}
    fit(start / "adapter", path, tmp_path, model, data | {"system": "Find it"}, **more)
    stock = stock_model(models(), start / "adapter", trainable=True).eval()
    loss = stock_matching_loss(stock, AutoProcessor.from_pretrained(models()), rows, SYSTEM, **plain)
    loss.backward()
    assert history(tmp_path)[-1]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert distance(weights(tmp_path / "adapter"), stepped(stock), weights(start / "adapter")) < 2e-5
    assert len(packs.items) == len(rows) + len(documents_of(rows))
    assert max(packs.tokens) <= data.get("max_pack_tokens", 8192)


@slow
@pytest.mark.parametrize("name", ["ddp", "zero3", *(pytest.param(name, marks=release) for name in ("zero2", "fsdp"))])
def test_two_ranks_equal_one_and_resume_on_one(name, models, path, alone, tmp_path):
    on_ranks(name, models, path, tmp_path, max_steps=2, accumulate_grad_batches=2, callbacks=[NoDocumentTwice()])
    assert (
        history(tmp_path)[-1]["val/ndcg@10"] == [line for line in alone.history if "val/loss" in line][0]["val/ndcg@10"]
    )
    resumed = on_ranks("one", models, path, tmp_path, ckpt_path=tmp_path / "checkpoints/step-000002")
    assert distance(resumed.weights, alone.weights) < 1e-4
    losses = [[line["train/loss"] for line in run.history if "train/loss" in line] for run in (resumed, alone)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def on_ranks(name, models, path, root, **options):
    """One step has a single row, so a rank has none."""
    model = MODEL | {"objective": Contrastive(0.2), "train": ["merger", "embeddings"]}
    data = {"val": path, "global_batch_size": 7}
    return strategy_runs.fit(name, models(), path, root, model, data, **{"max_steps": 3} | options)


@pytest.fixture(scope="module")
def alone(models, path, tmp_path_factory):
    return on_ranks("one", models, path, tmp_path_factory.mktemp("alone"))


def test_a_document_that_ranks_share_goes_to_the_one_with_less_to_do():
    assert owners_of([(10, {1: 50, 2: 30, 3: 20}), (10, {2: 30, 3: 20, 4: 5})]) == {1: 0, 4: 1, 2: 1, 3: 1}


@slow
def test_validation_scores_each_query_against_the_whole_set(models, rows, start):
    from sklearn.metrics import ndcg_score

    model, processor = stock_model(models(), start / "adapter"), AutoProcessor.from_pretrained(models())
    documents = documents_of(rows)
    queries = [row["query"] for row in rows if row is not rows[5]]
    with torch.no_grad():
        vectors = torch.stack([stock_vector(model, processor, document) for document in documents])
        asked = torch.stack([stock_vector(model, processor, query, SYSTEM) for query in queries])
    relevant = [[found for row in rows if row["query"] == query for found in positives_of(row)] for query in queries]
    truth = np.array([[document in found for document in documents] for found in relevant])
    scores = history(start)[-1]
    for prefix, size in [("val/", 32), ("val/size_8/", 8)]:
        cosines = torch.cosine_similarity(asked[:, None, :size], vectors[:, :size], dim=2).numpy()
        assert scores[f"{prefix}ndcg@10"] == pytest.approx(ndcg_score(truth, cosines, k=10))
        found = np.take_along_axis(truth, np.argsort(-cosines), axis=1)
        for k in (1, 5):
            assert scores[f"{prefix}recall@{k}"] == pytest.approx((found[:, :k].sum(1) / truth.sum(1)).mean())
    assert scores["val_low/ndcg@10"] < scores["val/ndcg@10"] < scores["val_high/ndcg@10"]
    page = write_report(start).read_text()
    assert "ndcg@10" in page and "<figcaption>to find" in page and "[a.png]" in page
    assert len((start / "suspects.jsonl").read_text().splitlines()) == len(rows)


def test_a_query_that_is_anothers_document_is_not_its_own_negative():
    a, b, c = (Item(key, "") for key in range(3))
    queries = [Item(0, "", True, (b,)), Item(2, "", True, (a,))]
    vectors = torch.tensor([[1.0, 0], [0.8, 0.6], [0, 1]])
    losses, are_first = Contrastive(1.0).results(vectors, queries, {item.key: item.key for item in (a, b, c)}).T
    assert losses.tolist() == pytest.approx([0, np.log1p(np.exp(0.6))]) and are_first.tolist() == [1, 0]
    searches = [
        Search(0, query, [vectors[item.key].numpy() for item in (query, *query.positives)]) for query in queries
    ]
    assert [found.rank for found in rankings(searches)] == [1, 2]


@slow
def test_a_step_whose_only_row_breaks_is_passed_over(models, rows, tmp_path):
    picture = shutil.copy(rows[0]["positive"]["image"], tmp_path / "a.png")

    class Breaker(Callback):
        def on_fit_start(self, trainer, module):
            picture.write_bytes(b"broken")

    records = [{"query": "Q", "positive": positive, "negatives": ["N"]} for positive in (picture, *"ABCDEFG")]
    data = {"on_error": "skip", "global_batch_size": 1, "shuffle": False}
    options = {"max_steps": 2, "callbacks": [Breaker()], "enable_checkpointing": False}
    fit(models(), records, tmp_path / "run", {"objective": Contrastive()}, data, **options)
    assert ["train/loss" in line for line in history(tmp_path / "run")] == [False, True]


def test_a_tie_or_a_nan_counts_against_the_positive():
    def ranks(vector):
        queries = [Item(n, "", True, (Item(10 + n, ""),)) for n in range(3)]
        return [found.rank for found in rankings([Search(0, query, [vector, vector]) for query in queries])]

    assert ranks(np.ones(4)) == ranks(np.full(4, np.nan)) == [3, 3, 3]


@slow
def test_it_learns_and_the_best_ndcg_is_kept(models, tmp_path):
    rows = [{"query": f"{letter}?", "positive": letter.upper() * 2} for letter in "abcdefgh"]
    model = {"objective": Contrastive(), "optimizer": {"lr": 3e-3}, "score_untuned": True}
    keeper = Checkpointer({"monitor": "val/ndcg@10"})
    fit(models(), rows, tmp_path, model, {"val": rows}, max_steps=20, callbacks=[keeper], check_val_every_n_epoch=10)
    scores = [line["val/recall@1"] for line in history(tmp_path) if "val/recall@1" in line]
    assert scores[0] < 0.5 and max(scores) == 1
    assistant = load(tmp_path)
    cosines = assistant.embed([row["query"] for row in rows], True) @ assistant.embed([r["positive"] for r in rows]).T
    assert cosines.argmax(1).tolist() == list(range(8))


@slow
def test_embed_and_predict_give_the_plain_vectors(models, rows, start, tmp_path):
    model, processor = stock_model(models(), start / "adapter"), AutoProcessor.from_pretrained(models())
    items = [rows[3]["positive"], "Four", rows[6]["query"], "Four"]
    assistant = load(start)
    with torch.no_grad():
        documents = torch.stack([stock_vector(model, processor, item) for item in items])
        queries = torch.stack([stock_vector(model, processor, item, SYSTEM) for item in items])
    torch.testing.assert_close(assistant.embed(items), documents, atol=1e-5, rtol=0)
    torch.testing.assert_close(assistant.embed(items, query=True), queries, atol=1e-5, rtol=0)
    torch.testing.assert_close(assistant.embed("Four", instruction=SYSTEM), queries[1:2], atol=1e-5, rtol=0)
    short = torch.nn.functional.normalize(documents[1:2, :8])
    torch.testing.assert_close(assistant.embed(["Four"], size=8), short, atol=1e-5, rtol=0)
    assert assistant.embed([]).shape == (0, 32)
    with pytest.raises(UserError, match="Call embed"):
        assistant.ask("What?")
    with pytest.raises(UserError, match=r"rows\[1\]: missing file"):
        assistant.embed(["Four", "gone.png"])
    with pytest.raises(UserError, match="one column of the table"):
        assistant.embed(pd.DataFrame({"text": ["Four", "Five"]}))
    with pytest.warns(UserWarning, match="not embedded: caption"):
        assistant.embed([{"text": "Four", "caption": "Five"}])

    records = [items[0] | {"id": "first"}, {"query": "Four", "positive": items[0]}, {"text": "Four"}]
    data = VLDataModule(predict=records, num_workers=0)
    runs.trainer(tmp_path).predict(VLModule(start, predictions_path=tmp_path / "out.jsonl"), data)
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [line["id"] for line in written] == ["first", 1, 2]
    for lines in (written, assistant.predict(records)):
        assert [line["is_query"] for line in lines] == [False, True, False]
        found = torch.tensor([line["embedding"] for line in lines])
        torch.testing.assert_close(found, torch.stack([documents[0], queries[1], documents[1]]), atol=1e-5, rtol=0)


@slow
@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ({"objective": Contrastive(sizes=[33])}, {}, "at most the model's width, 32"),
        ({"metrics": ["anls"]}, {}, "no answers for model.metrics"),
        ({}, {"global_batch_size": 1}, "Raise data.global_batch_size"),
        ({"objective": None}, {}, "set model.objective to Contrastive"),
    ],
)
def test_settings_that_cannot_work_are_refused(model, data, message, models, tmp_path):
    with pytest.raises(UserError, match=message):
        fit(models(), [{"query": "a", "positive": "b"}], tmp_path, {"objective": Contrastive()} | model, data)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"margin": -1}, {"sizes": [0]}, {"size_weights": [1]}])
def test_wrong_arguments_are_refused(options):
    with pytest.raises(UserError, match=next(iter(options))):
        Contrastive(**options)
