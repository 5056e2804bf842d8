"""A virtual environment for each trainer, with no extras. All use the calling environment's torch."""

import importlib.metadata
import subprocess
import sysconfig
import venv
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).resolve().parents[2]
PINS = {
    "ours": [f"--editable={CHECKOUT}"],
    "ms-swift": ["ms-swift==4.6.0", "transformers==5.19.0", "peft==0.20.0", "qwen-vl-utils==0.0.14", "av==18.1.1"],
    "trl": ["trl==1.20.0", "transformers==5.27.1", "peft==0.22.0", "av==18.1.1"],
    "llama-factory": ["llamafactory==0.9.5", "transformers==5.6.0", "peft==0.18.1"],
}
SHARED = ("torch", "torchvision")


def pip(python: Path | str, *arguments: str | Path) -> None:
    subprocess.run([python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def link_with_dependencies(name: str, folder: Path, extras: frozenset[str] = frozenset()) -> None:
    """Links an installed package and what it needs, and no more: a trainer that finds deepspeed or wandb imports it."""
    package = importlib.metadata.distribution(name)
    for top in {file.parts[0] for file in package.files or []} - {"..", "__pycache__"}:
        if not (folder / top).is_symlink():
            (folder / top).symlink_to(str(package.locate_file(top)))
    for needed in map(Requirement, package.requires or []):
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in {"", *extras}):
            link_with_dependencies(needed.name, folder, frozenset(needed.extras))


def python_of(trainer: str, work: Path) -> Path:
    """The interpreter that runs a trainer. Installs it on first use."""
    root = work / "venvs" / trainer
    python = root / "bin" / "python"
    stamp = root / "installed.txt"
    as_here = (*SHARED, "transformers", "peft", "lightning") if trainer == "ours" else SHARED
    pins = [*PINS[trainer], *(f"{name}=={importlib.metadata.version(name)}" for name in as_here)]
    if stamp.exists() and stamp.read_text().splitlines() == pins:
        return python
    print(f"Installing {trainer} into {root}", flush=True)
    venv.create(root, clear=True, symlinks=True, with_pip=True)
    (root / "shared").mkdir()
    for name in SHARED:
        link_with_dependencies(name, root / "shared")
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(root)}))
    (site_packages / "shared.pth").write_text(f"{root / 'shared'}\n")
    pip(python, "install", *pins)
    stamp.write_text("\n".join(pins))
    return python
