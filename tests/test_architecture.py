"""Imports point one way, and each kind of knowledge has one home."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import vl_lightning
from vl_lightning.run_folder import RunFolder

ROOT = Path(vl_lightning.__file__).parent
# A module may import from its own line and the lines below.
LAYERS = [
    {"__main__", "cli", "demo"},
    {"selftest"},
    {"inference", "module"},
    {"training"},
    {"datamodule", "data_needs", "augmentation"},
    {"checkpoint", "export", "strategies", "report"},
    {"tuning"},
    {"objectives", "model"},
    {"rollouts"},
    {"rewards"},
    {"heads", "metrics"},
    {"families"},
    {"batching"},
    {"run_folder", "record", "earlier_rows", "templates"},
    {"migrations"},
    {"data"},
    {"pack", "options"},
    {"json_schema", "configured", "files", "locks", "hub", "console", "signals", "errors", "rounding"},
]


def imports():
    """Each module's imports from the package, those for type checking aside."""
    names = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.rglob("*.py")
    }
    del names["__init__"]
    graph = {}
    for name, path in names.items():
        body = [node for node in ast.parse(path.read_text()).body if "if TYPE_CHECKING" not in ast.unparse(node)[:20]]
        statements = [node for top in body for node in ast.walk(top) if isinstance(node, ast.ImportFrom)]
        targets = [
            f"{node.module}.{alias.name}".removeprefix("vl_lightning.")
            for node in statements
            for alias in node.names
            if node.module.startswith("vl_lightning")
        ]
        graph[name] = {target if target in names else target.rpartition(".")[0] for target in targets} & names.keys()
    return graph


def test_imports_point_down_and_form_no_cycle():
    graph = imports()
    level = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    upward = [
        (a, b) for a, targets in graph.items() for b in targets if level[b.split(".")[0]] < level[a.split(".")[0]]
    ]
    assert not upward
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)


def test_every_public_name_resolves():
    assert all(getattr(vl_lightning, name).__name__ == name for name in vl_lightning.__all__)


def lines_matching(pattern, home):
    paths = [path for path in ROOT.rglob("*.py") if not path.is_relative_to(ROOT / home)]
    lines = [(path, line) for path in paths for line in path.read_text().splitlines()]
    return [f"{path.relative_to(ROOT)}: {line.strip()}" for path, line in lines if re.search(pattern, line)]


def test_only_families_know_a_familys_names_markers_and_geometry():
    names = r"[Qq]wen\d|idefics|\bvisual\b|language_model|vision_model|text_model|\.connector\b|deepstack|linear_attn"
    markers = r"<\|(?!grounding)|im_start|im_end|_pad\b|end_of_utterance|vision_start"
    geometry = r"grid_thw|spatial_merge|temporal_patch|patch_size|scale_factor|[Mm]-?[Rr]o[Pp][Ee]|second_per_grid"
    for pattern in (names, markers, geometry):
        assert not lines_matching(pattern, "families")
        assert lines_matching(pattern, "nowhere")


def test_only_the_run_folder_spells_out_its_files():
    names = [path.name for path in vars(RunFolder("run")).values() if getattr(path, "suffix", "")]
    assert len(names) > 5
    lines = lines_matching("|".join(f'"{re.escape(name)}"' for name in names), "run_folder.py")
    assert all(line.startswith("migrations/") for line in lines)  # those are the names of an earlier release


def test_the_release_tier_names_tests_that_exist():
    tests = Path(__file__).parent
    source = "".join(path.read_text() for path in tests.rglob("test_*.py"))
    names = re.findall(r"^test_\w+", (tests / "release_tier.txt").read_text(), re.MULTILINE)
    assert names and not [name for name in names if f"def {name}(" not in source]


@pytest.mark.slow
def test_load_imports_no_lightning():
    code = "import sys; from vl_lightning import load; sys.exit('lightning' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
