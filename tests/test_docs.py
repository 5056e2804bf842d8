"""The manual's examples run, on small models in place of the published ones.

`python` and `bash` blocks run in CI. All other commands are parsed there, and run in the release tier.
"""

import argparse
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from functools import partial
from glob import glob
from pathlib import Path

import pytest
import yaml
from commands import run_cli
from hub_stand_in import hub_stand_in
from manual import CHECKOUT, PAGES, blocks, commands_in, commands_of
from manual_folder import fill, made_small
from runs import fit, history
from vllm_stand_in import StandIn

from vl_lightning.cli.data import _Check
from vl_lightning.cli.parsing import KitCLI
from vl_lightning.families.registry import FAMILIES

# By how a command begins: the test or script that runs it, where no page's own test can.
RUN_BY = {
    r"pip install [.\"]|scripts/demo.sh": "scripts/test_install.sh",
    r"scripts/test(_\w+)?.sh|scripts/install_\w+.sh|pytest ": "scripts/test_release.sh",
    r"vl-lightning selftest$": "test_every_check_passes_offline_and_leaves_only_its_result",
    r"vl-lightning export SOURCE OUT": "test_a_merged_model_replaces_an_adapter_and_the_repositorys_own_files_stay",
    r"vl-lightning fit .* --trainer.num_nodes 2": "test_a_silent_node_ends_the_job_which_resumes_bit_for_bit",
    r"sbatch vllm.sbatch": "test_the_job_starts_both_warns_the_training_alone_and_ends_the_server",
    r"scripts/slurm/local_cluster.sh -- ": "test_srun_inside_salloc_starts_the_ranks",
    r"scripts/slurm/local_cluster.sh": "test_a_requeued_zero_3_job_ends_with_the_unbroken_weights",
    r"python scripts/faults.py": "test_the_fault_script",
    r"transformers serve|pip install transformers\[serving\]": "test_the_server_gives_the_answers_of_ask",
    r"micromamba |export PATH|pip install sentencepiece|pip download|tar |convert=|python \$convert|llama-": (
        "test_llama_server_gives_the_log_probabilities_of_transformers"
    ),
    r"ollama ": "test_ollama_gives_the_log_probabilities_of_transformers",
}
# These need a GPU, or are benchmarks: those take long, and some fail on a slow machine.
ONLY_PARSED = r"vllm serve|python scripts/(benchmark/|benchmark_data.py --rows|grpo_vqa_rad|measure_merge|media_g|soak)"
# What a page's commands take for granted.
BEFORE = {
    "annotations": ["fit --config my-run.yaml --data.train export --trainer.default_root_dir runs/kites"],
    "checkpoints": ["fit --config my-run.yaml --trainer.default_root_dir runs/first"],
    "evaluation": [f"fit --config my-run.yaml --trainer.default_root_dir runs/{name}" for name in "ab"],
    "hub": [
        "fit --config my-run.yaml --trainer.default_root_dir runs/my-run "
        "--hub.repo_id me/my-model --hub.checkpoints true"
    ],
    "vllm": [
        "fit --config my-grpo.yaml --trainer.default_root_dir runs/grpo "
        "--model.objective.engine \"{class_path: VLLM, init_args: {url: 'http://127.0.0.1:8000'}}\""
    ],
}
SMALLER = {
    "--trainer.devices 8": "--trainer.devices 2",
    "--nodes=4": "--nodes=1",
    "step-000500": "step-000002",
    "srun vl-lightning selftest": "srun --ntasks-per-node=2 --ntasks=2 vl-lightning selftest --only strategy",
    "--rank-memory": "--rank-memory 20000",
}


def each_page(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.stem)


def is_for_its_page(command):
    """Whether the test of its page runs it. In a sentence, one of vl-lightning is only named."""
    is_named = command.language is None and command.words[0] != "python"
    return not is_named and not re.match("|".join([*RUN_BY, ONLY_PARSED]), command.text)


def left_for_a_release(page):
    return [command for command in commands_of(page) if command.language != "bash" and is_for_its_page(command)]


@pytest.fixture
def workspace(models, mixed, tmp_path, monkeypatch):
    fill(tmp_path, models(), mixed[1])
    monkeypatch.setitem(FAMILIES, "qwen3_vl", FAMILIES["qwen3_vl"])  # an example replaces it
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    yield tmp_path
    sys.modules.pop("rating", None)


def train_rating(base, steps):
    model = {"heads": {"rating": {"class_path": "rating.Rating"}}, "optimizer": {"lr": 5e-3}}
    model["generation"] = {"max_new_tokens": 2}
    fit(base, "train.jsonl", "runs/rating", model, {"val": "val.jsonl"}, max_steps=steps, val_check_interval=steps)


def test_the_example_head_learns(workspace, models):
    train_rating(models(), 40)
    assert history(workspace / "runs/rating")[-1]["val/rating/accuracy"] == 1


def run_examples(page, models):
    if page.stem == "heads":
        train_rating(models(), 1)
        run_line("vl-lightning fit --config lora_2b", models)
    for language, code in blocks(page, "python", "bash", "yaml"):
        if named := re.match(r"# (\w+\.(py|yaml))\n", code):
            Path(named[1]).write_text(made_small(code, models))
        elif language == "python":
            exec(made_small(code, models), {"__name__": "example"})
        elif language == "bash":
            for command in filter(is_for_its_page, commands_in(code, language)):
                run_line(shlex.join(command.words), models, command.output)


def run_line(line, models, output=None):
    program, *arguments = shlex.split(made_small(line, models))
    if program == "vl-lightning":
        arguments = [path for word in arguments for path in ("*" in word and sorted(glob(word)) or [word])]
        code, out, err = run_cli(*arguments)
    else:
        words = for_this_machine(program, arguments)
        result = subprocess.run(words, capture_output=True, text=True, timeout=900)
        code, out, err = result.returncode, result.stdout, result.stderr
    assert code == 0, f"{line}\n{out}\n{err}"
    if output:
        Path(output).write_text(out)


def for_this_machine(program, arguments):
    if program == "python":
        return [sys.executable, CHECKOUT / arguments[0], *arguments[1:]]
    if program not in ("sbatch", "srun"):
        return [program, *arguments]
    if subprocess.run(["unshare", "--net", "--pid", "--mount-proc", "--fork", "true"], capture_output=True).returncode:
        pytest.skip("slurmd and its private network need root, and namespaces")
    if program == "sbatch":
        script = Path(next(word for word in arguments if word.endswith(".sbatch")))
        script.write_text(re.sub(r"#SBATCH --gpus.*\n", "", script.read_text()).replace("per-node=8", "per-node=2"))
        arguments = ["--wait", "--cpus-per-task=1", *arguments]
    return [CHECKOUT / "scripts/slurm/local_cluster.sh", "--", program, *arguments]


@pytest.mark.slow
@each_page(page for page in PAGES if blocks(page, "python", "bash"))
def test_a_pages_commands_and_programs_run(page, workspace, models):
    run_examples(page, models)


@pytest.mark.release
@each_page(filter(left_for_a_release, PAGES))
def test_a_pages_other_commands_run(page, workspace, models):
    with hub_stand_in(), StandIn(models()) as server:
        lines = [(f"vl-lightning {line}", None) for line in BEFORE.get(page.stem, [])]
        if not lines and any(command.words[0] != "python" for command in left_for_a_release(page)):
            run_examples(page, models)
        lines += [(shlex.join(command.words), command.output) for command in left_for_a_release(page)]
        for line, output in lines:
            for large, small in SMALLER.items():
                line = line.replace(large, small)
            run_line(re.sub(r"http://[\w.]+:8000", server.url, line), models, output)
            shutil.rmtree("runs/default", ignore_errors=True)  # or the next command would find its run finished


def stop_after_parsing():
    def then_stop(parse):
        return lambda *arguments: (parse(*arguments), sys.exit(0))

    for name in ("parse_args", "parse_intermixed_args"):
        setattr(argparse.ArgumentParser, name, then_stop(getattr(argparse.ArgumentParser, name)))
    KitCLI._set_seed = lambda _: sys.exit(0)  # the first thing that it does with the settings


def parse_script(path, arguments):
    """One that takes no arguments is only imported."""
    stop_after_parsing()
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.parent))
    for neighbour in path.parent.glob("*.py"):  # a helper of the tests may have its name
        sys.modules.pop(neighbour.stem, None)
    has_parser = "ArgumentParser" in path.read_text()
    assert has_parser or not arguments
    runpy.run_path(str(path), run_name="__main__" if has_parser else "imported")
    sys.exit(0)


def kit_arguments(words):
    """What a command gives to vl-lightning. None if it is for another program."""
    if words[0] == "sbatch":
        return ["fit", *words[words.index("--config") :]]
    if "vl-lightning" not in words:
        return None
    arguments = list(words[words.index("vl-lightning") + 1 :])
    if arguments[0] == "continue" and arguments[3:]:
        return ["fit", "--config", "my-run.yaml", *arguments[3:]]
    return arguments if arguments[1:] else [*arguments, "--help"]


@pytest.mark.slow
@each_page(filter(commands_of, PAGES))
def test_a_pages_commands_are_understood(page, workspace):
    for _, code in blocks(page, "yaml"):
        if named := re.match(r"# (\w+\.yaml)\n", code):
            Path(named[1]).write_text(code)
    served = yaml.safe_load(Path("my-grpo.yaml").read_text())
    served["model"]["objective"]["init_args"]["engine"] = {"class_path": "VLLM", "init_args": {"url": "http://a:1"}}
    for command in dict.fromkeys(commands_of(page)):
        program, *rest = command.words
        if command.language == "bash" and is_for_its_page(command):
            continue
        for config in map(Path, re.findall(r"runs/[\w-]+/config.yaml", command.text)):
            config.parent.mkdir(parents=True, exist_ok=True)
            config.write_text(yaml.safe_dump(served))
        if arguments := kit_arguments(command.words):
            result = run_cli(*arguments, prepare=stop_after_parsing)
        elif program == "python" and rest[0].startswith("scripts/"):
            result = run_cli(prepare=partial(parse_script, CHECKOUT / rest[0], rest[1:]))
        else:
            continue
        assert result.code == 0, f"{command.text}\n{result.err}"


def test_every_command_has_a_test_that_runs_it():
    tests = "".join(path.read_text() for path in (CHECKOUT / "tests").rglob("test_*.py"))
    assert not [name for name in RUN_BY.values() if f"def {name}(" not in tests and not (CHECKOUT / name).is_file()]
    commands = [command for page in PAGES for command in commands_of(page)]
    assert not [start for start in RUN_BY if not any(re.match(start, command.text) for command in commands)]
    runnable = ("vl-lightning ", "python scripts/", "sbatch ", "srun ", "hf download ")
    assert not [item.text for item in filter(is_for_its_page, commands) if not item.text.startswith(runnable)]
    ours = [word for command in commands for word in command.words if word.startswith(("scripts/", "tests/"))]
    assert not [path for path in ours if not (CHECKOUT / path).exists()]


def test_the_manual_names_each_extra_and_no_other():
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    text = "".join(page.read_text() for page in PAGES)
    named = {*re.findall(r"`(\w+)` extra\b", text), *re.findall(r'"\.\[(\w+)\]"', text)}
    assert named | {"dev"} == set(extras)


@pytest.mark.slow
@each_page(page for page in PAGES if blocks(page, "py"))
def test_a_pages_programs_for_a_server_import_what_exists(page):
    for _, code in blocks(page, "py"):
        compile(code, page.name, "exec")
        exec("\n".join(re.findall(r"^(?:from|import) .*", code, re.MULTILINE)), {})


@pytest.mark.slow
@each_page(page for page in PAGES if blocks(page, "yaml"))
def test_a_pages_settings_are_accepted(page, workspace):
    for _, code in blocks(page, "yaml"):
        (workspace / "example.yaml").write_text(code)
        cli = _Check(["--model.name_or_path", "any", "--config", "example.yaml"], run=False)
        assert all(key in cli.config[section] for section, keys in yaml.safe_load(code).items() for key in keys)


@each_page(PAGES)
def test_links_lead_somewhere(page):
    for target, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readme_links_every_page():
    readme = PAGES[0].read_text()
    assert not [page.name for page in (CHECKOUT / "docs").glob("*.md") if f"](docs/{page.name}" not in readme]
