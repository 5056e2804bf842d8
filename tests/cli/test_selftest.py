import json
import subprocess
import sys

import pytest
from commands import run_cli

from vl_lightning.model import attention


def results(folder):
    return json.loads((folder / "selftest.json").read_text())


@pytest.mark.slow
def test_every_check_passes_offline_and_leaves_only_its_result(tmp_path):
    result = run_cli("selftest", cwd=tmp_path, env={"HF_HUB_OFFLINE": 1}, timeout=900)
    assert result.code == 0, result.out + result.err
    found = results(tmp_path)
    kinds = {check["name"].partition(",")[0] for check in found["checks"]}
    assert kinds > {"attention", "gradient", "shared prefixes", "sampling", "compiled blocks", "save and resume"}
    assert all(check["name"] in result.out and check["error"] <= check["allowed"] for check in found["checks"])
    assert found["speed"]["stock"]["tokens_per_s"] > 0 and found["versions"]["torch"] in result.out
    assert "compiled sampling" in kinds and min(found["speed"]["sampled_tokens_per_s"].values()) > 0
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["selftest.json"]


@pytest.mark.slow
def test_a_broken_path_is_caught_with_the_setting_that_turns_it_off(tmp_path):
    def break_shared_prefixes():
        sound = attention.packed_attention

        def broken(query, key, value, visibility, *others):
            return sound(query, key, value * (1.1 if visibility.has_shared else 1), visibility, *others)

        attention.packed_attention = broken

    result = run_cli("selftest", "--only", "qwen2_vl", cwd=tmp_path, prepare=break_shared_prefixes)
    assert result.code == 1 and "FAILED. Set data.share_prefixes to false." in result.out
    verdicts = {check["name"]: check["passed"] for check in results(tmp_path)["checks"]}
    assert verdicts["gradient, qwen2_vl, 32-true"] and not verdicts["shared prefixes, qwen2_vl"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_3"])
def test_on_several_ranks_it_checks_the_strategy(strategy, tmp_path):
    command = [
        sys.executable,
        "-m",
        "vl_lightning",
        "selftest",
        "--only=strategy",
        "--strategy",
        strategy,
        "--devices=2",
    ]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
    assert [(check["name"], check["passed"]) for check in results(tmp_path)["checks"]] == [
        (f"strategy {strategy}", True)
    ]


def test_it_replaces_no_file_of_the_users(tmp_path):
    (tmp_path / "selftest.json").write_text("mine")
    assert "set another --out" in run_cli("selftest", cwd=tmp_path).err
    assert (tmp_path / "selftest.json").read_text() == "mine"
