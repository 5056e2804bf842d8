"""recipes: the configs and job scripts inside the package."""

from argparse import ArgumentParser
from importlib.resources import files
from importlib.resources.abc import Traversable

from vl_lightning.errors import did_you_mean, require


def shipped() -> dict[str, Traversable]:
    """A config goes by its name without the ending."""
    found = [file for file in (files("vl_lightning") / "recipes").iterdir() if file.name.endswith((".yaml", ".sbatch"))]
    found.sort(key=lambda file: (file.name.endswith(".sbatch"), file.name))
    return {file.name.removesuffix(".yaml"): file for file in found}


def run(command: str, arguments: list[str]) -> None:
    parser = ArgumentParser("vl-lightning recipes", description="Lists the recipes. `--config NAME` takes any of them.")
    parser.add_argument("name", nargs="?", help="print this one, to copy and change")
    name = parser.parse_args(arguments).name
    recipes = shipped()
    if name:
        name = name.removesuffix(".yaml")
        require(name in recipes, f"There is no recipe {name!r}.{did_you_mean(name, recipes)}")
        print(recipes[name].read_text(encoding="utf-8"), end="")
        return
    for name, file in recipes.items():
        comment = next(line for line in file.read_text(encoding="utf-8").splitlines() if line.startswith("# "))
        print(f"{name:<20} {comment[2:].partition('. ')[0].rstrip('.')}.")
