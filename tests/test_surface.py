"""Programs written against a release keep working: names, parameters, commands and keys may only be added."""

import inspect
import json
import re
from functools import reduce
from pathlib import Path

import pytest
from commands import run_cli

import vl_lightning
import vl_lightning.heads

RELEASES = {
    f"{path.parent.name}-{path.stem}": json.loads(path.read_text())
    for path in Path(__file__).parent.glob("frozen/*/surface*.json")
}
every_release = pytest.mark.parametrize("released", RELEASES.values(), ids=RELEASES)


def parameters(name):
    """As they are written in the signature, less the annotations. A property has None."""
    target = reduce(getattr, name.split("."), vl_lightning)
    if isinstance(target, property):
        return None
    signature = inspect.signature(target.__init__ if inspect.isclass(target) else target)
    bare = [item.replace(annotation=item.empty) for item in signature.parameters.values()]
    # An option group may gain fields, so as a default it is known by its class.
    return [re.sub(r"=(\w+)\(.*\)$", r"=\1()", "*:" * (item.kind == item.KEYWORD_ONLY) + str(item)) for item in bare]


def flags(command):
    result = run_cli(command, "--help")
    assert result.code == 0, result.err
    return sorted(set(re.findall(r"(?m)^  (?:-\w(?: \w+)?, )?(--[\w.]+)", result.out)))


@every_release
def test_released_names_are_still_exported(released):
    assert set(released["vl_lightning"]) <= set(vl_lightning.__all__)
    assert set(released["vl_lightning.heads"]) <= set(vl_lightning.heads.__all__)


@every_release
def test_released_parameters_keep_their_places_and_defaults(released):
    for name, old in released["parameters"].items():
        new = parameters(name)
        if old is None:
            assert new is None, name
            continue
        by_position = [item for item in old if not item.startswith("*")]
        assert new[: len(by_position)] == by_position, name
        assert set(old) <= set(new), name
        assert all("=" in item for item in set(new) - set(old)), f"{name} has a new parameter with no default"


@every_release
def test_released_commands_take_their_flags_and_config_keys(released):
    for command, old in released["commands"].items():
        assert not set(old) - set(flags(command)), command
