"""Whole GRPO steps against a stand-in for vLLM."""

import copy
import math
import string
import time
from pathlib import Path

import pytest
import torch
import yaml
from chats import chat, stock_model, write_rows
from commands import free_port, run_cli
from peft import get_peft_model_state_dict
from post_training import TwoTurns
from ranks import on_ranks
from runs import distance, fit, history, weights
from short_runs import fit_arguments, saved_steps
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import BPE
from torchvision.transforms import v2
from transformers import PreTrainedTokenizerFast
from vllm_runs import id_sums, media_rows, served_fit, text_rows
from vllm_stand_in import GENERATE, LOAD, UNLOAD, StandIn, frames_in

from vl_lightning import VLLM, Checkpointer, Checkpointing, FSDP2Strategy, LoRA, UserError
from vl_lightning.batching.feature_cache import FeatureCache
from vl_lightning.errors import StopWithCheckpoint
from vl_lightning.families.qwen.folding import split_stamp


def gaps(root):
    return [line["train/sampler_gap"] for line in history(root)]


def saving():
    return {"callbacks": [Checkpointer(Checkpointing(every_n_steps=100))]}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "smolvlm"])
def test_the_server_sees_the_pictures_and_weights_that_train(models, mixed, tmp_path, family):
    rows = media_rows(mixed[1], tmp_path, takes_video=family != "smolvlm")
    data = {"transform": v2.ColorJitter(0.5, 0.5), "max_pixels": 70 * 70 if family != "smolvlm" else None}
    with StandIn(models(family)) as server:
        served_fit(models(family), rows, tmp_path, server.url, {"beta": 0.1}, data=data, max_steps=2)
    assert len(gaps(tmp_path)) == 2 and max(gaps(tmp_path)) < 1e-4 < history(tmp_path)[1]["train/kl"]
    paths = [Path(request["lora_path"]) for request in server.sent(LOAD)]
    assert len(set(paths)) == 2 and all(path.parent == tmp_path / "served" for path in paths)
    assert [request["lora_name"] for request in server.sent(UNLOAD)] == [path.name for path in paths]
    assert not (tmp_path / "served").exists()
    assert {request["sampling_params"]["n"] for request in server.sent(GENERATE)} == {2}


@pytest.mark.slow
def test_cached_features_and_pictures_that_an_episode_is_told_reach_the_server(models, mixed, tmp_path, monkeypatch):
    hits, get = [], FeatureCache.get
    monkeypatch.setattr(FeatureCache, "get", lambda *arguments: hits.append(get(*arguments)) or hits[-1])
    rows = write_rows(tmp_path / "rows.jsonl", mixed[1][:1])
    with StandIn(models()) as server:
        server._choice = ending_at_once(server)
        sizes = {"generations": 4, "max_new_tokens": 60}
        data = {"feature_cache": True}
        served_fit(models(), rows, tmp_path, server.url, sizes, data=data, kind=TwoTurns, max_steps=1)
        served_fit(models(), rows, tmp_path / "again", server.url, sizes, data=data, kind=TwoTurns, max_steps=1)
    assert any(hit is not None for hit in hits) and max(gaps(tmp_path) + gaps(tmp_path / "again")) < 1e-4
    told = [frames_in(request["content_parts"][-1])[0].getpixel((0, 0)) for request in server.sent(GENERATE)]
    assert any(colour[1:] == (0, 0) for colour in told)


def ending_at_once(server):
    """One drawn token, and then a forced end."""
    choice = server._choice

    def short(model, prompt, media, settings, index):
        first = choice(model, prompt, media, settings | {"max_tokens": 1}, index)
        forced = {"max_tokens": 1, "logit_bias": {str(settings["stop_token_ids"][0]): 100.0}}
        end = choice(model, prompt + first["token_ids"], media, settings | forced, index)
        end["token_ids"] = first["token_ids"] + end["token_ids"]
        end["logprobs"]["content"][:0] = first["logprobs"]["content"]
        return end

    return short


def skewed(replies):
    """Makes the server seem to have found each first token far less likely, and the others a little likelier."""

    def edit(reply):
        for choice in reply["choices"]:
            for place, entry in enumerate(choice["logprobs"]["content"]):
                entry["logprob"] += 0.3 if place else -1.0
        replies.append(copy.deepcopy(reply))

    return edit


@pytest.mark.slow
def test_each_token_counts_by_its_capped_importance_in_all_updates_and_after_a_resume(models, tmp_path):
    rows = text_rows(tmp_path, 2)
    fit(models(), rows, tmp_path / "start", {"lora": LoRA(r=4, alpha=4)})
    start = tmp_path / "start/adapter"
    replies = []
    objective = {"generations": 4, "scale_rewards": False, "importance_cap": 1.5, "max_sampler_gap": 1.0, "clip": 9.0}
    twice = objective | {"updates": 2}
    with StandIn(models(), edit=skewed(replies)) as server:
        served_fit(start, rows, tmp_path / "one", server.url, objective)
        served_fit(start, rows, tmp_path / "two", server.url, twice, max_steps=2)
        served_fit(start, rows, tmp_path / "cut", server.url, twice, **saving())
    checkpoint = tmp_path / "cut/checkpoints/step-000001"
    served_fit(start, rows, tmp_path / "cut", None, twice, max_steps=2, ckpt_path=checkpoint)

    stock = stock_model(models(), start, trainable=True)
    optimizer = torch.optim.SGD([parameter for parameter in stock.parameters() if parameter.requires_grad], lr=0.5)
    old = {}
    for runs in (["one"], ["two", "cut"]):
        losses = []
        for row, reply in enumerate(replies[:2]):
            answers = [choice["token_ids"] for choice in reply["choices"]]
            rewards = torch.tensor(id_sums(answers))
            for number, (ids, advantage) in enumerate(zip(answers, rewards - rewards.mean(), strict=True)):
                logits = stock(input_ids=torch.tensor([reply["prompt_token_ids"] + ids])).logits[0, -len(ids) - 1 : -1]
                log_probs = logits.log_softmax(1)[range(len(ids)), ids]
                ratio = (log_probs - old.setdefault((row, number), log_probs.detach())).exp()
                losses.append(-advantage * ratio * torch.tensor([1.5, math.exp(-0.3)])[: len(ids)])
        optimizer.zero_grad()
        torch.cat(losses).mean().backward()
        optimizer.step()
        for run in runs:
            trained = weights(tmp_path / run / "adapter")
            assert distance(trained, get_peft_model_state_dict(stock), start=weights(start)) < 1e-4
    assert history(tmp_path / "one")[0]["train/capped_share"] == pytest.approx(0.5, abs=0.1)


def nothing(completions, **columns):
    return [0.0] * len(completions)


@pytest.mark.slow
def test_another_model_stops_the_first_step_even_if_no_sample_has_an_advantage(models, tmp_path, monkeypatch):
    monkeypatch.setattr("vllm_runs.id_sums", nothing)
    with StandIn(models(tied=True)) as server, pytest.raises(UserError, match="max_sampler_gap is 0.2"):
        served_fit(models(), text_rows(tmp_path), tmp_path, server.url)


@pytest.mark.slow
def test_a_temperature_needs_processed_log_probs(models, tmp_path):
    rows = text_rows(tmp_path, 2)
    with StandIn(models()) as server:
        with pytest.raises(UserError, match="--logprobs-mode processed_logprobs"):
            served_fit(models(), rows, tmp_path / "raw", server.url, {"temperature": 0.95})
        assert not server.adapters
        server.processed = True
        served_fit(models(), rows, tmp_path, server.url, {"temperature": 0.7})
    tokenizer = server.processor.tokenizer
    settings = server.sent(GENERATE)[-1]["sampling_params"]
    banned = set(map(int, settings["logit_bias"]))
    assert {tokenizer.convert_tokens_to_ids("<|image_pad|>"), len(tokenizer)} < banned
    assert tokenizer.eos_token_id in set(settings["stop_token_ids"]) - banned
    assert gaps(tmp_path)[0] < 0.2


@pytest.mark.parametrize("is_served", [True, False])
def test_samples_end_at_a_stop_string(models, tmp_path, is_served):
    objective = {"max_new_tokens": 40, "stop": list(string.printable)}
    with StandIn(models()) as server:
        served_fit(models(), text_rows(tmp_path, 1), tmp_path, server.url if is_served else None, objective)
    [line] = history(tmp_path)
    assert line["train/length"] < 12 and line["train/truncated_share"] == 0


def changed_choice(**fields):
    return lambda reply: reply["choices"][0].update(fields)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda reply: reply["prompt_token_ids"].insert(3, 7), r"text.jsonl:1.*differs from ours, from token 3 on"),
        (lambda reply: reply.pop("prompt_token_ids"), "no reply of vLLM's form"),
        (changed_choice(token_ids=[50], finish_reason="length"), "Raise its --max-model-len"),
        (changed_choice(logprobs=None), "no finite log-probability"),
    ],
    ids=["prompt", "form", "length", "log-probs"],
)
def test_a_reply_that_cannot_be_trained_on_stops_the_run(models, tmp_path, edit, words):
    with StandIn(models(), edit=edit) as server, pytest.raises(StopWithCheckpoint, match=words):
        served_fit(models(), text_rows(tmp_path, 1), tmp_path, server.url)


@pytest.mark.slow
def test_faults_that_pass_are_tried_again_and_a_silent_server_ends_the_run_with_a_checkpoint(models, tmp_path):
    faults = {LOAD: [None, 0], GENERATE: ["hang", "hang", None, 503]}

    def fault(route, request):
        status = faults[route].pop() if faults.get(route) else None
        return (time.sleep(1.5) or 0) if status == "hang" else status

    engine = {"timeout": 1.0, "retries": 1}
    with StandIn(models(), fault=fault) as server, pytest.raises(StopWithCheckpoint, match="timeout of 1 s"):
        served_fit(models(), text_rows(tmp_path, 1), tmp_path, server.url, engine=engine, max_steps=3, **saving())
    assert saved_steps(tmp_path) == [1] and len(server.sent(GENERATE)) == 4
    assert not (tmp_path / "served").exists()


def stops(base, rows, root, url):
    with pytest.raises(StopWithCheckpoint) as stop:
        options = {"max_steps": 3, "devices": 2, "strategy": FSDP2Strategy()} | saving()
        served_fit(base, rows, root, url, engine={"retries": 0}, **options)
    return str(stop.value)


@pytest.mark.slow
def test_a_server_that_fails_one_rank_ends_both_with_a_checkpoint(models, tmp_path):
    def fault(route, request):
        is_late = route == GENERATE and request["model"].startswith("step-000001")
        return 0 if is_late and "Say 1" in server.processor.decode(request["token_ids"]) else None

    with StandIn(models(), fault=fault) as server:
        first, second = on_ranks(2, stops, models(), text_rows(tmp_path, 2), tmp_path, server.url, timeout=120)
    assert first == second and "text.jsonl:2" in first and "vLLM is not there" in first
    assert saved_steps(tmp_path) == [1] and len(server.sent(LOAD)) == 2


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"lora": None}, "Set model.lora"),
        ({"lora": LoRA(dora=True)}, "adapters with DoRA"),
        ({"lora": LoRA(parts=["language", "merger"])}, "ignores LoRA on the vision tower"),
        ({"train": ["merger"]}, "modules trained in full"),
        ({"new_tokens": ["<new>"]}, "trained token rows"),
        ({}, "vLLM is not there"),
    ],
)
def test_what_cannot_work_is_refused_before_the_weights_load(models, tmp_path, monkeypatch, model, words):
    monkeypatch.delattr("vl_lightning.training.building.Builder.provide")
    url = f"http://127.0.0.1:{free_port()}"
    with pytest.raises(UserError, match=words):
        served_fit(models(), text_rows(tmp_path), tmp_path, url, model=model, engine={"retries": 0})


@pytest.mark.parametrize(("family", "words"), [("qwen3_vl", "one set of frame times"), ("smolvlm", "takes no videos")])
def test_a_row_that_cannot_be_sent_is_named_at_the_start(models, mixed, tmp_path, family, words):
    [clip] = mixed[1][3]["videos"]
    parts = [{"type": "video", "video": clip}, {"type": "video", "video": clip, "video_start": 1}]
    two = {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "x"}]}
    rows = write_rows(tmp_path / "rows.jsonl", [chat("Hi", "x"), two])
    with StandIn(models(family)) as server, pytest.raises(UserError, match=f"rows.jsonl:2.*{words}"):
        served_fit(models(family), rows, tmp_path, server.url)
    assert not server.log


@pytest.mark.parametrize("url", ["localhost:8000", "http://me:hush@host", "http://me:hush/x@host", "http://h/?a=hush"])
def test_a_url_with_a_secret_is_refused_unseen(url):
    with pytest.raises(UserError, match="model.objective.engine.url") as refusal:
        VLLM(url)
    assert "hush" not in str(refusal.value)


def test_a_time_stamp_is_parted_from_the_sign_that_it_has_merged_with():
    signs = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ<"]
    backend = Tokenizer(BPE({sign: number for number, sign in enumerate(signs)}, [("Ġ", "<")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    for before in ("See ", "See"):
        parts = split_stamp(tokenizer.encode(f"{before}<1.5 seconds>"), 1.5, tokenizer)
        assert parts == (tokenizer.encode(before), tokenizer.encode("<1.5 seconds>"))


@pytest.mark.slow
def test_the_command_line_resumes_with_another_server_or_none_and_stores_no_key(models, mixed, tmp_path):
    root = tmp_path / "run"
    key = {"MY_KEY": "hush-hush"}
    with StandIn(models()) as first, StandIn(models()) as second:
        first.fault = lambda route, request: 401 if request.get("lora_name", "").startswith("step-000001") else None
        second.fault = lambda route, request: 401 if request.get("lora_name", "").startswith("step-000002") else None
        engine = {"class_path": "VLLM", "init_args": {"url": first.url, "api_key_env": "MY_KEY"}}
        arguments = {"rewards": ["vllm_runs.id_sums"], "generations": 2, "max_new_tokens": 2}
        settings = {"model.objective": {"class_path": "GRPO", "init_args": arguments}, "trainer.max_steps": 3}
        rows = write_rows(tmp_path / "rows.jsonl", mixed[1][:4])
        settings |= {"model.objective.engine": engine, "data.train": rows, "data.num_workers": 1}
        result = run_cli(*fit_arguments(models(), root, settings), env=key)
        assert result.code and "answered 401" in result.err and "hush" not in result.err, result.err
        assert saved_steps(root) == [1] and first.keys == {"Bearer hush-hush"}
        resume = ["fit", "--config", root / "config.yaml"]
        result = run_cli(*resume, f"--model.objective.engine.url={second.url}/v1/", env=key)
        assert saved_steps(root)[-1] == 2 and len(second.sent(GENERATE)) == 4, result.err
    stored = yaml.safe_load((root / "config.yaml").read_text())["model"]["objective"]["init_args"]["engine"]
    assert stored["class_path"] == "vl_lightning.VLLM"
    result = run_cli(*resume, "--model.objective.engine=null")
    assert result.code == 0 and len(history(root)) == 3, result.err
    files = [path for path in root.rglob("*") if path.is_file()]
    assert not [path for path in files if b"hush" in path.read_bytes()]
    assert not [path for path in files if path.parent != root and b"127.0.0.1" in path.read_bytes()]
