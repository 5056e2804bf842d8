"""Tables, import paths and values in messages."""

import pytest

from vl_lightning import UserError
from vl_lightning.console import table
from vl_lightning.data.limits import brief
from vl_lightning.errors import import_class


def test_a_table_aligns_wide_letters_and_keeps_markup_as_text():
    assert table([["[bold]x :cat:", 1], ["猫", 22.5]]).splitlines() == [
        "  [bold]x :cat:     1",
        "  猫             22.5",
    ]


def test_import_paths(tmp_path, monkeypatch):
    (tmp_path / "kit_of_mine").mkdir()
    (tmp_path / "kit_of_mine/broken.py").write_text("import not_installed")
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        import_class("builtins.dict.fromkeys", "key") == import_class("builtins:dict.fromkeys", "key") == dict.fromkeys
    )
    with pytest.raises(UserError, match="key: cannot import.*not_installed"):
        import_class("kit_of_mine.broken.Head", "key")


def test_a_value_in_a_message_has_no_signature():
    assert (
        brief({"url": f"https://example.invalid/a.png?key={'s' * 200}"}) == "{'url': 'https://example.invalid/a.png'}"
    )
