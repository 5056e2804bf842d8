"""A run has one result. Every command takes it, it holds all that answering needs, and it moves with its folder."""

import json
import shutil
import signal
import warnings

import pytest
import torch
from chats import chat, write_rows
from commands import run_cli
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from post_training import pairs_of
from runs import SGD, distance, fit, history, trainer, weights
from safetensors.torch import load_file, save_file
from short_runs import fit_arguments, signal_in_step

import vl_lightning
from vl_lightning import DPO, GRPO, Checkpointer, UserError, VLDataModule, VLModule
from vl_lightning.checkpoint.weights import find_weights
from vl_lightning.families.qwen import Qwen
from vl_lightning.families.registry import FAMILIES
from vl_lightning.model.network import Network

ROWS = [chat("A?", "one"), chat("B?", "two")]
NO_WORKERS = {"num_workers": 0}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def described(folder):
    return json.loads((folder / "vl_lightning.json").read_text())


@pytest.fixture(scope="module")
def monitored(models, tmp_path_factory):
    """A run of six steps whose best is step 2, and its arguments for any folder."""
    folder = tmp_path_factory.mktemp("monitored")
    rows = write_rows(folder / "rows.jsonl", ROWS)
    settings = dict.fromkeys(("data.train", "data.val", "data.test", "data.predict"), rows)
    settings |= {"trainer.val_check_interval": 2, "checkpoint.monitor": "val/loss", "checkpoint.mode": "max"}
    settings["model.generation.max_new_tokens"] = 2

    def arguments(root, changes=()):
        return fit_arguments(models(), root, settings | dict(changes))

    assert run_cli(*arguments(folder / "run")).code == 0
    return folder / "run", arguments


def killed_in_step(step, arguments, run, changes=()):
    assert run_cli(*arguments(run, changes), prepare=signal_in_step(step, signal.SIGKILL)).code == -signal.SIGKILL


def anew_and_stopped(run, arguments):
    shutil.rmtree(run / "checkpoints")
    killed_in_step(4, arguments, run, {"model.optimizer.lr": 0.1})


STATES = {
    "finished": (lambda run, arguments: None, "adapter", 2),
    "no checkpoints": (lambda run, arguments: shutil.rmtree(run / "checkpoints"), "adapter", 2),
    "no adapter": (lambda run, arguments: shutil.rmtree(run / "adapter"), "checkpoints/step-000002", 2),
    "best removed": (lambda run, arguments: shutil.rmtree(run / "checkpoints/step-000002"), "adapter", 2),
    "last wanted": (lambda run, arguments: run_cli(*arguments(run, {"checkpoint.use_best": False})), "adapter", 6),
    "trained on and stopped": (
        lambda run, arguments: killed_in_step(
            10, arguments, run, {"trainer.max_steps": 12, "checkpoint.monitor": None}
        ),
        "checkpoints/step-000008",
        8,
    ),
    "begun anew and stopped": (anew_and_stopped, "checkpoints/step-000002", 2),
}


@pytest.mark.slow
@pytest.mark.parametrize("state", STATES)
def test_every_command_takes_the_same_weights(state, monitored, tmp_path):
    change, place, step = STATES[state]
    run = shutil.copytree(monitored[0], tmp_path / "run")
    change(run, monitored[1])
    result = find_weights(run)
    assert (result.folder, result.step) == (run / place, step)
    assert (result.hash == find_weights(monitored[0]).hash) == (step == 2 and state != "begun anew and stopped")

    for command in ("validate", "test", "predict"):
        assert run_cli(command, "--config", run / "config.yaml").code == 0
        used = lines(run / "evaluations.jsonl")[-1]
        assert (used["run"], used["step"], used["hash"]) == (result.run, step, result.hash)
    assert run_cli("export", run, tmp_path / "out").code == 0
    assert described(tmp_path / "out")["hash"] == result.hash
    expected = weights(result.folder)
    assert distance(VLModule.load_from_checkpoint(run).state_dict(), expected) == 0
    loaded = {name.replace(".adapter0", ""): item for name, item in vl_lightning.load(run).model.state_dict().items()}
    assert all(torch.equal(loaded[name.removeprefix("base_model.model.")], value) for name, value in expected.items())


@pytest.mark.parametrize("stock", [False, True])
def test_in_python_the_module_is_left_with_the_best_and_can_train_on(stock, models, tmp_path):
    def saver():
        keeping = {"monitor": "val/loss", "mode": "max"}
        return ModelCheckpoint(**keeping) if stock else Checkpointer(keeping)

    options = {"data": {"val": ROWS}, "max_steps": -1}
    whole = fit(models(), ROWS, tmp_path / "whole", max_epochs=4, **options)
    module = fit(models(), ROWS, tmp_path / "run", max_epochs=3, callbacks=[saver()], **options)
    assert described(tmp_path / "run/adapter")["step"] == 1
    assert distance(module.state_dict(), weights(tmp_path / "run/adapter")) == 0
    [scores] = module.trainer.validate(module, module.data, verbose=False)
    assert scores["val/loss"] == pytest.approx(history(tmp_path / "run")[0]["val/loss"], rel=1e-6)
    module.trainer.fit_loop.max_epochs = 4
    module.trainer.fit(module, module.data)
    assert history(tmp_path / "run")[-1]["val/loss"] == pytest.approx(whole.scores["val/loss"], rel=1e-6)


@pytest.mark.parametrize(("losses", "best"), [([3, 1, 2], 2), ([1, 1, 1], 3)])
def test_a_tie_goes_to_the_lower_loss_and_then_to_the_later_step(losses, best, models, tmp_path):
    class Scripted(Callback):
        def on_validation_end(self, trainer, module):
            module.scores.update({"val/token_accuracy": 1.0, "val/loss": losses[trainer.global_step - 1]})

    callbacks = [Scripted(), Checkpointer({"monitor": "val/token_accuracy"})]
    fit(models(), ROWS, tmp_path, data={"val": ROWS}, max_steps=3, callbacks=callbacks)
    assert described(tmp_path / "adapter")["step"] == best


@pytest.mark.parametrize("everything", [False, True])
def test_what_is_frozen_or_thawed_in_mid_run_is_saved_and_resumed(everything, models, tmp_path):
    class Switch(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            for name, parameter in module.named_parameters():
                if "lora_" in name:
                    parameter.requires_grad_(trainer.global_step != 2 or "q_proj" in name)

        def on_train_end(self, trainer, module):
            if everything:
                module.freeze()

    def run(name, start=None):
        model = {"optimizer": {"lr": 0.01}}
        callbacks = [Switch(), Checkpointer({"every_n_steps": 3})]
        return fit(models(), ROWS, tmp_path / name, model, ckpt_path=start, max_steps=4, callbacks=callbacks)

    module = run("whole")
    saved = weights(tmp_path / "whole/adapter")
    assert len(saved) == sum("lora_" in name for name, _ in module.named_parameters())
    run("resumed", tmp_path / "whole/checkpoints/step-000003")
    assert distance(weights(tmp_path / "resumed/adapter"), saved) == 0


@pytest.fixture
def prompts(monkeypatch):
    """The ids of each prompt that is answered."""
    seen = []
    sample = Network.sample

    def recording(self, packs, *arguments, **options):
        for pack in packs:
            asked = pack.prompts or pack
            seen.extend(asked.input_ids[row].tolist() for row in asked.visibility.rows() if asked.rows)
        return sample(self, packs, *arguments, **options)

    monkeypatch.setattr(Network, "sample", recording)
    return seen


@pytest.mark.parametrize(
    "family",
    ["qwen3_vl", *(pytest.param(name, marks=pytest.mark.slow) for name in sorted(FAMILIES.keys() - {"qwen3_vl"}))],
)
def test_asking_gives_the_prompt_ids_of_validation(family, models, mixed, prompts, tmp_path):
    image = mixed[1][0]["images"][0]
    record = {"image": image, "problem": "Why?", "answer": "So."}
    source = {"path": [record], "prompt": "Question: {problem}\nBe brief."}
    model = {"metrics": ["exact_match"], "generation": {"max_new_tokens": 1}}
    module = fit(models(family), source, tmp_path, model, {"val": source, "system": "You grade leaves."})
    [validated] = prompts

    with warnings.catch_warnings(action="ignore"):
        for assistant in (vl_lightning.load(tmp_path), vl_lightning.load(module)):
            assistant.ask("Why?", image)
            assistant.ask("Question: Why?\nBe brief.", image)
            assistant.predict(record)
        data = VLDataModule(predict=[{"image": image, "problem": "Why?"}], **NO_WORKERS)
        trainer(tmp_path / "later").predict(VLModule(tmp_path), data)
        assert prompts == [validated] * 8
        assistant.ask("Why?", image, system="")
    assert prompts[-1] != validated


def test_sources_with_different_system_turns_must_be_told_apart(models, prompts, tmp_path):
    sources = {name: {"path": ROWS[:1], "system": f"Speak {name}."} for name in ("French", "Latin")}
    fit(models(), ROWS, tmp_path, {"metrics": ["exact_match"], "generation": {"max_new_tokens": 1}}, {"val": sources})
    assistant = vl_lightning.load(tmp_path)
    with pytest.raises(UserError, match="name a source: French, Latin"):
        assistant.ask("A?")
    assistant.ask("A?", source="Latin", max_new_tokens=1)
    assert prompts[-1] in prompts[:2] and "Latin" in assistant._voices["default"].encoder.chat.tokenizer.decode(
        prompts[-1]
    )


def test_the_longest_answer_follows_the_run_and_a_cut_one_is_marked(models, tmp_path):
    def limit(root):
        return described(root / "adapter")["settings"]["generation"]["max_new_tokens"]

    fit(models(), [chat("Q", "word " * 200)], tmp_path / "long")
    assert limit(tmp_path / "long") > 1000
    objective = GRPO(["exact_match"], generations=2, max_new_tokens=3)
    fit(models(), ROWS, tmp_path / "sampled", {"objective": objective}, {"val": ROWS})
    assert limit(tmp_path / "sampled") == 3
    with pytest.warns(UserWarning, match="cut off"):
        assert vl_lightning.load(tmp_path / "sampled").ask("A?").truncated

    for given, expected in [({"top_k": 5}, 3), ({"max_new_tokens": 1}, 1)]:
        data = VLDataModule(predict=ROWS, **NO_WORKERS)
        trainer(tmp_path / "later").predict(VLModule(tmp_path / "sampled", generation=given), data)
        assert data.generation.max_new_tokens == expected


def test_a_base_with_one_changed_weight_is_refused_everywhere(models, tmp_path):
    base = shutil.copytree(models(), tmp_path / "base")
    rows = write_rows(tmp_path / "rows.jsonl", ROWS)
    fit(base, rows, tmp_path / "run")
    tensors = load_file(base / "model.safetensors")
    tensors[max(tensors)].view(-1)[0] += 1
    save_file(tensors, base / "model.safetensors", {"format": "pt"})

    scored = ["--model.name_or_path", tmp_path / "run", "--trainer.default_root_dir", tmp_path / "scores"]
    for command in (
        ["ask", tmp_path / "run", "A?"],
        ["export", tmp_path / "run", tmp_path / "out"],
        ["test", *scored, "--data.test", rows],
        ["predict", *scored, "--data.predict", rows],
    ):
        result = run_cli(*command)
        assert result.code == 1 and "is not the base that" in result.err, command
    assert run_cli("ask", tmp_path / "run", "A?", "--base", models(), "--max_new_tokens=1").code == 0


class Weighted(VLModule):
    def __init__(self, pull: float = 0.5, **kwargs):
        super().__init__(**kwargs)
        self.pull = pull
        self.scale = torch.nn.Parameter(torch.ones(1))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx)["loss"] + self.pull * self.scale.sum()


def test_load_from_checkpoint_gives_the_settings_and_the_weights_at_once(models, tmp_path):
    data = VLDataModule(pairs_of(ROWS), pairs_of(ROWS), **NO_WORKERS)
    module = Weighted(
        0.25, name_or_path=models(), objective=DPO(beta=0.3), metrics=["cer"], generation={"max_new_tokens": 1}, **SGD
    )
    trainer(tmp_path, max_steps=2, callbacks=[Checkpointer()]).fit(module, data)

    loaded = Weighted.load_from_checkpoint(tmp_path / "checkpoints/step-000002", map_location="cpu")
    assert (loaded.pull, loaded.settings.objective.beta, loaded.lr, loaded.settings.scorer.names) == (
        0.25,
        0.3,
        0.5,
        ["cer"],
    )
    assert distance(loaded.state_dict(), module.state_dict()) == 0 and loaded.scale != 1
    [scores] = trainer(tmp_path / "again").validate(loaded, data, verbose=False)
    assert scores["val/margin"] == pytest.approx(module.scores["val/margin"], rel=1e-4) and scores["val/margin"] > 0.01

    description = described(tmp_path / "adapter")
    description["settings"]["objective"] = {"class_path": "vl_lightning.GRPO", "init_args": {"rewards": ["os.system"]}}
    (tmp_path / "adapter/vl_lightning.json").write_text(json.dumps(description))
    with pytest.raises(UserError, match="names os.system, and a file alone must not make code run"):
        VLModule.load_from_checkpoint(tmp_path / "adapter")


def test_an_adapter_brings_its_familys_settings(models, tmp_path, monkeypatch):
    class Own(Qwen):
        pass

    usual = FAMILIES["qwen3_vl"]
    for name, family in {
        "settings": Qwen("stamps", "thousandths", prefix_cost=0.5),
        "class": Own(**vars(usual)),
    }.items():
        with monkeypatch.context() as patch:
            patch.setitem(FAMILIES, "qwen3_vl", family)
            fit(models(), ROWS, tmp_path / name)
    assert VLModule(tmp_path / "settings").spec.family.prefix_cost == 0.5 != usual.prefix_cost
    with pytest.raises(UserError, match=r"trained with the family .*Own. Put it into FAMILIES\['qwen3_vl'\]"):
        vl_lightning.load(tmp_path / "class")


@pytest.mark.slow
@pytest.mark.parametrize("first_stage", [{"model.lora.dropout": 0}, {"model.lora": None}], ids=["adapter", "whole"])
def test_pairs_are_scored_against_the_start_of_their_own_run(first_stage, models, tmp_path):
    rows = write_rows(tmp_path / "pairs.jsonl", pairs_of(ROWS))
    shared = dict.fromkeys(("data.train", "data.val", "data.test"), rows) | {"trainer.max_steps": 2}
    assert run_cli(*fit_arguments(models(), tmp_path / "sft", shared | first_stage)).code == 0
    shared |= {"model.objective": "DPO"} | first_stage
    for name, start, rate in [("a", models(), 0.001), ("b", tmp_path / "sft", 0.003)]:
        assert run_cli(*fit_arguments(start, tmp_path / name, shared | {"model.optimizer.lr": rate})).code == 0
    curves = history(tmp_path / "a")
    shutil.rmtree(tmp_path / "sft")
    shutil.rmtree(tmp_path / "b/checkpoints")

    for config, flags in [("a", ["--ckpt_path", tmp_path / "b/adapter"]), ("b", [])]:
        result = run_cli("test", "--config", tmp_path / config / "config.yaml", *flags)
        assert result.code == 0, result.err
        scored = lines(tmp_path / config / "evaluations.jsonl")[-1]
        assert scored["hash"] == described(tmp_path / "b/adapter")["hash"]
        assert scored["scores"]["test/margin"] == pytest.approx(history(tmp_path / "b")[-1]["val/margin"], rel=1e-3)
        assert scored["scores"]["test/margin"] > 0.01
    assert history(tmp_path / "a") == curves


@pytest.mark.slow
@pytest.mark.parametrize("second_stage", [{}, {"model.merge_adapter": True}], ids=["continued", "merged"])
def test_a_run_moves_to_another_machine_without_its_parent(second_stage, models, tmp_path):
    here = tmp_path / "here"
    base = shutil.copytree(models(), here / "models/base")
    rows = write_rows(here / "rows.jsonl", ROWS)
    shared = {
        "data.train": rows,
        "data.val": "rows.jsonl",
        "model.scheduler.name": "constant",
        "model.scheduler.warmup": 0,
    }
    assert run_cli(*fit_arguments(base, here / "runs/parent", shared), cwd=here).code == 0
    for name, steps in [("whole", 4), ("child", 2)]:
        child = fit_arguments(
            here / "runs/parent", f"runs/{name}", shared | second_stage | {"trainer.max_steps": steps}
        )
        assert run_cli(*child, cwd=here).code == 0
    shutil.rmtree(here / "runs/parent")
    there = here.rename(tmp_path / "there")
    run = (there / "runs/child").rename(there / "runs/renamed")

    result = run_cli("validate", "--config", run / "config.yaml", cwd=tmp_path)
    assert result.code == 0, result.err
    assert lines(run / "evaluations.jsonl")[-1]["scores"]["val/loss"] == pytest.approx(history(run)[-1]["val/loss"])
    copy = shutil.copytree(run, there / "runs/copy")
    result = run_cli("fit", "--config", copy / "config.yaml", "--trainer.max_steps=4", cwd=tmp_path)
    assert result.code == 0 and "model.revision" not in result.out, result.err
    assert distance(weights(copy / "adapter"), weights(there / "runs/whole/adapter")) == 0
    assert described(run / "adapter")["step"] == 2

    assert run_cli("export", run, tmp_path / "out").code == 0
    answer = vl_lightning.load(run).ask("A?", max_new_tokens=6)
    shutil.rmtree(there / "runs")
    assert vl_lightning.load(tmp_path / "out").ask("A?", max_new_tokens=6) == answer


@pytest.mark.slow
def test_a_run_is_continued_on_grown_data_and_never_validates_on_what_its_parent_learned(models, tmp_path):
    def rows(count):
        return write_rows(tmp_path / f"{count}.jsonl", [chat(f"{n}?", "a") for n in range(count)][::-1])

    def validated(run):
        return {line["question"] for line in lines(run / "val_predictions.jsonl")}

    settings = {"data.train": rows(20), "data.val_fraction": 0.1, "trainer.max_steps": 1}
    settings |= {"model.metrics": ["exact_match"], "model.generation.max_new_tokens": 1}
    assert run_cli(*fit_arguments(models(), tmp_path / "first", settings)).code == 0
    learned = {f"{n}?" for n in range(20)} - validated(tmp_path / "first")

    second = ["continue", tmp_path / "first", tmp_path / "second", "--data.train", rows(40), "--data.val_fraction=0.5"]
    assert run_cli(*second).code == 0 and "is finished" in run_cli(*second).out
    held_out = validated(tmp_path / "second")
    assert len(held_out) > 5 and not held_out & learned
    assert described(tmp_path / "second/adapter")["parent"]["hash"] == described(tmp_path / "first/adapter")["hash"]
    assert run_cli("validate", "--config", tmp_path / "second/config.yaml").code == 0
    assert validated(tmp_path / "second") == held_out

    flags = ["--data.train", rows(3), "--data.val", rows(45), "--data.val_fraction=0"]
    assert run_cli("continue", tmp_path / "second", tmp_path / "third", *flags).code == 0
    assert validated(tmp_path / "third") == held_out | {f"{n}?" for n in range(40, 45)}
