"""Puts a record under our keys: by the source's `ignore`, templates and `columns`, and by common spellings."""

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.templates import filled, value_at
from vl_lightning.data.layouts.values import Record, present
from vl_lightning.data.layouts.watched import Watched, watch
from vl_lightning.data.media.kinds import kind_of
from vl_lightning.errors import did_you_mean, require
from vl_lightning.options import Source

COLUMN_ABSENT = "a key named in `columns` is absent"
OWN_TURNS = "the row has turns of its own, so `prompt` is not used"


class Renamer:
    def __init__(self, source: Source) -> None:
        for ours, theirs in source.columns.items():
            require(
                ours in keys.ALL and isinstance(theirs, str),
                f"The columns of {source.path} map {ours!r} to {theirs!r}.{did_you_mean(str(ours), keys.ALL)} "
                f"Write {{our key: your name}}, where our key is one of: {', '.join(keys.ALL)}.",
            )
        self._source, self._ignored = source, set(map(keys.plain, source.ignore))
        self.names_the_answer = source.answer is not None or bool(source.columns.keys() & keys.ANSWER)
        self.names_the_question = bool(source.columns.keys() & keys.QUESTION)

    def ignores(self, path: tuple[str, ...]) -> bool:
        return keys.plain(path[-1]) in self._ignored or keys.plain(".".join(path)) in self._ignored

    def __call__(self, record: Record, notes: list[str]) -> tuple[Watched, list[str]]:
        """Also returns the record's own keys that gave way to a column or template."""
        known, source = Watched(), self._source
        for key, value in record.items():
            name = keys.plain(key)
            # pandas writes a null as NaN, which differs from itself.
            if value is not None and value == value and name not in self._ignored:
                known[name if name == key or name not in record and name not in known else str(key)] = watch(value)

        ours = {}
        for name, theirs in source.columns.items():
            ours[name] = value_at(known, theirs)
            if ours[name] is None and COLUMN_ABSENT not in notes:
                notes.append(COLUMN_ABSENT)
        has_turns = present(ours, (*keys.CHAT, "texts")) or present(known, (*keys.CHAT, "texts"))
        if source.prompt is not None and has_turns:
            notes.append(OWN_TURNS)
        templates = [("question", "prompt", None if has_turns else source.prompt)]
        templates += [("system", "system", source.system), ("answer", "answer", source.answer)]
        named = Watched({**known, **{name: value for name, value in ours.items() if value is not None}})
        ours |= {
            name: filled(template, named, setting) for name, setting, template in templates if template is not None
        }
        known.read |= named.read & known.keys()

        overridden = []
        for theirs in map(keys.plain, source.columns.values()):
            known.pop(theirs, None)
        for name in ours:
            for rival in next((group for group in keys.GROUPS if name in group), [name]):
                is_caption = rival == "text" and name not in source.columns
                if rival in known and not is_caption:
                    overridden += [rival] * (rival not in known.read)
                    del known[rival]
        known |= {name: value for name, value in ours.items() if value is not None}
        known.read -= ours.keys() - named.read
        if not present(known, (*keys.IMAGES, *keys.VIDEOS, "vid")):
            _adopt_media(known)
        return known, overridden


def _adopt_media(known: Watched) -> None:
    """Takes the first key that is a common name for media and holds some. A local file comes before a URL."""
    for key, value in sorted(known.items(), key=lambda item: "url" in item[0]):
        if keys.MEDIA_ALIAS.fullmatch(key):
            kind = kind_of(value[0] if isinstance(value, list) and value else value)
            if kind in ("image", "video"):
                known["video" if "video" in key else kind] = known.pop(key)
                return
