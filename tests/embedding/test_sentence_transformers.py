"""The merged export in sentence-transformers, and its cached loss."""

import json
import shutil

import pytest
import torch
from chats import stock_model
from peft import get_peft_model_state_dict
from PIL import Image
from runs import distance, fit, history, weights
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, Qwen3VLConfig

from vl_lightning import Contrastive, UserError, load
from vl_lightning.export.folder import export
from vl_lightning.export.public_copy import write_public_copy
from vl_lightning.tuning.embedders import is_embedder

pytestmark = pytest.mark.slow
SYSTEM = "Find it."
SGD = {"optimizer": {"name": "sgd", "lr": 0.01}}


@pytest.fixture(scope="module")
def rows(mixed):
    """Nothing recurs, since sentence-transformers would take it for a negative."""
    images = [mixed[1][0]["images"][0], *mixed[1][4]["images"]]
    return [{"anchor": f"Picture {n}", "positive": image, "negative": "No" * (n + 1)} for n, image in enumerate(images)]


def exported(base, rows, root):
    from sentence_transformers import SentenceTransformer

    fit(base, rows, root / "run", SGD | {"objective": Contrastive()}, {"system": SYSTEM})
    export(root / "run", root / "merged", merge=True)
    write_public_copy(root / "merged", root / "public")
    return SentenceTransformer(str(root / "public"), device="cpu")


def assert_same_vectors(theirs, ours, rows):
    picture = Image.open(rows[1]["positive"])
    items = ["Short", "A longer text", picture, {"text": "Wide", "image": picture}, {"image": picture, "text": "Wide"}]
    for encode, query in [(theirs.encode, False), (theirs.encode_document, False), (theirs.encode_query, True)]:
        torch.testing.assert_close(encode(items, convert_to_tensor=True), ours.embed(items, query), atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5", "smolvlm"])
def test_the_merged_export_gives_our_vectors(family, models, rows, tmp_path):
    base = shutil.copytree(models(family), tmp_path / "base")
    if family == "smolvlm":  # as published, its chats open with the tokenizer's own first token
        AutoTokenizer.from_pretrained(base, bos_token="<|im_start|>").save_pretrained(base)
    assert_same_vectors(exported(base, rows, tmp_path), load(tmp_path / "run"), rows)


def test_a_base_as_qwen_publishes_it_gets_one_end_token_and_needs_no_output_matrix(models, rows, tmp_path):
    from tokenizers import Tokenizer
    from tokenizers.processors import TemplateProcessing

    base = shutil.copytree(models(), tmp_path / "base")
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    end = ("<|endoftext|>", tokenizer.token_to_id("<|endoftext|>"))
    tokenizer.post_processor = TemplateProcessing(f"$A {end[0]}", special_tokens=[end])
    tokenizer.save(str(base / "tokenizer.json"))
    tensors = load_file(base / "model.safetensors")
    (base / "model.safetensors").unlink()
    del tensors["lm_head.weight"]
    shard = "model-00001-of-00001.safetensors"
    save_file(tensors, base / shard, {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, shard)}
    (base / "model.safetensors.index.json").write_text(json.dumps(index))
    untuned = load(base)
    assert torch.equal(untuned.embed(["Text"]), load(models()).embed(["Text"]))
    with pytest.raises(UserError, match="writes no text"):
        untuned.ask("What?")
    assert_same_vectors(exported(base, rows, tmp_path), load(tmp_path / "merged"), rows)


def test_the_gradient_is_that_of_its_cached_matryoshka_loss(models, rows, tmp_path):
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss, MatryoshkaLoss

    theirs = exported(models(), rows, tmp_path)
    start = tmp_path / "run/adapter"
    adapted = stock_model(models(), start, trainable=True)
    theirs[0].model = adapted.get_base_model().model
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    prompts = [theirs.prompts[name] for name in ("query", "document", "document")]
    features = [theirs.preprocess(items, prompt) for items, prompt in zip(columns.values(), prompts, strict=True)]
    cached = CachedMultipleNegativesRankingLoss(theirs, mini_batch_size=2)
    loss = MatryoshkaLoss(theirs, cached, [32, 16, 4], [1, 0.5, 2])(features, None)
    loss.backward()
    torch.optim.SGD([parameter for parameter in adapted.parameters() if parameter.requires_grad], lr=0.01).step()
    expected = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    model = SGD | {"objective": Contrastive(sizes=[32, 16, 4], size_weights=[1, 0.5, 2])}
    for accumulation in (1, 4):
        root = tmp_path / str(accumulation)
        fit(start, rows, root, model, {"system": SYSTEM}, accumulate_grad_batches=accumulation)
        assert history(root)[-1]["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert distance(weights(root / "adapter"), expected, weights(start)) < 2e-5


@pytest.mark.parametrize(("kind", "message"), [("Pooling", "pooling of another kind"), ("Dense", "with Dense")])
def test_a_published_model_that_pools_otherwise_is_refused(kind, message, tmp_path):
    (tmp_path / "modules.json").write_text(json.dumps([{"path": "", "type": f"sentence_transformers.models.{kind}"}]))
    (tmp_path / "config.json").write_text('{"pooling_mode": "mean"}')
    with pytest.raises(UserError, match=message):
        is_embedder(tmp_path, Qwen3VLConfig())
