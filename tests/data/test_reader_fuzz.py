"""Whatever goes into the readers, only a sound result or one of our own errors comes out."""

import json
import os
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet
import pytest
from folders import write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from media_files import image_bytes, noise, numbered_frames, write_video
from test_annotations import SETS
from test_containers import LINES, RECORDS, as_csv, records, write_stream
from test_layouts import CALL, TEXT, TOOL, chat, llava

from vl_lightning.data.containers import open_tables
from vl_lightning.data.containers.table import Remarked
from vl_lightning.data.layouts import RowReader, keys
from vl_lightning.data.media import load_frames, load_image, probe_image, probe_video
from vl_lightning.data.row import Box, Image, Ref, Video
from vl_lightning.errors import RowError, UserError
from vl_lightning.options import Source


def fuzz(examples):
    """FUZZ_SCALE=100 searches a hundred times as long."""
    examples *= int(os.environ.get("FUZZ_SCALE", 1))
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


WORDS = st.sampled_from(
    [*keys.ALL, "role", "content", "type", "user", "assistant", "bytes", "path", "name", "bbox", "ref", "v", "v.mp4"]
    + ["", " ", "<image>", "<video>\n", "<bbox>", "[", "[]", "{}", "[[1]]", "data:", "data:,é", "file://", "\0", "nan"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=3) | st.text(max_size=4) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
VIDEO_PART = {"type": "video", "video": ["a.png"], "fps": 1, "video_start": 0, "video_end": 1, "max_pixels": 9}
SOUND_RECORDS = [
    chat("<image>Q<ref-object>", "<bbox>", images=["a"], objects={"ref": ["x"], "bbox": [[1, 2]], "image_id": [0]}),
    chat([VIDEO_PART, {"type": "image"}, TEXT], [TEXT], images=[{"bytes": b"x", "path": None}], id=1),
    llava(("human", "<video>"), ("function_call", CALL), ("observation", "A"), video="v", tools=[TOOL], system="S"),
    {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": [CALL], "loss": True}]},
    {"images": None, "texts": [{"user": "Q", "assistant": "A"}]},
    {"image": "a", "instruction": "Q", "input": "x", "answer": ["A"], "answers": [{"answer": 1}], "history": [[1, 2]]},
    {"qid": 1, "vid": "v", "query": "Q", "relevant_windows": [[0, 1], {"start": 1, "end": 9}]},
]


def changed(draw, value):
    """The value with one of its branches replaced or added."""
    if isinstance(value, dict) and value:
        key = draw(st.sampled_from(list(value)) if draw(st.integers(0, 5)) else WORDS)
        return {**value, key: changed(draw, value.get(key)) if draw(st.integers(0, 3)) else draw(VALUES)}
    if isinstance(value, list) and value:
        at = draw(st.integers(0, len(value) - 1))
        return [*value[:at], changed(draw, value[at]) if draw(st.integers(0, 3)) else draw(VALUES), *value[at + 1 :]]
    return draw(VALUES)


def damaged(draw, content):
    content = bytearray(content)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(content)))
        patch = draw(st.binary(max_size=4) | st.sampled_from([b'"', b"\n", b"\r", b",", b"[", b"}", b"\xff" * 4]))
        content[at : at + draw(st.sampled_from([len(patch)] * 4 + [0, len(content)]))] = patch
    return bytes(content)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    for ending in ("mp4", "webm", "avi"):
        write_video(folder / f"v.{ending}", numbered_frames(26), 10)
    for name, content in {
        "a.jsonl": "\n".join(LINES).encode(),
        "a.json": json.dumps(RECORDS, indent=1).encode(),
        "a.csv": as_csv().encode(),
        "a.tsv": as_csv("\t", show=repr).encode("utf-8-sig"),
        "a.txt": b"v 0 1.5##a jump\nv 1 2##a fall\n",
    }.items():
        (folder / name).write_bytes(content)
    pyarrow.parquet.write_table(pa.Table.from_pylist(RECORDS), folder / "a.parquet")
    write_stream(pa.Table.from_pylist(RECORDS), str(folder / "a.arrow"))
    return folder


@fuzz(700)
@given(st.data())
def test_layouts(folder, data):
    record = data.draw(st.sampled_from(SOUND_RECORDS))
    assert RowReader(Source("rows"), folder)(record).turns
    for _ in range(data.draw(st.integers(1, 2))):
        record = changed(data.draw, record)
    with suppress(RowError):
        row = RowReader(Source("rows"), folder)(record)
        assert "user" in [turn.role for turn in row.turns]
        assert all(0 <= start < end <= 2.6 for start, end in row.spans)
        json.dumps([row.tools, row.answers, row.id, [turn.tool_calls for turn in row.turns]])
        for turn in row.turns:
            assert turn.weight >= 0 and all(
                part and isinstance(part, str | Image | Video | Box | Ref) for part in turn.parts
            )
            assert "True, True" not in str([isinstance(part, str) for part in turn.parts])


@fuzz(400)
@given(st.data())
def test_containers(folder, tmp_path_factory, data):
    sound = data.draw(st.sampled_from(sorted(folder.glob("a.*"))))
    path = tmp_path_factory.mktemp("case", numbered=True) / sound.name
    assert len(records(open_tables(Source(str(sound)), "train", folder / ".cache"))) == 2
    path.write_bytes(damaged(data.draw, sound.read_bytes()))
    with suppress(UserError):
        (table,) = open_tables(Source(str(path)), "train", path.parent)
        for index in range(len(table)):
            assert table.where(index).startswith(str(path))
            with suppress(RowError):
                assert RowReader(Source("rows"), folder)(table.record(index)).turns


@fuzz(100)
@given(st.sampled_from(sorted(SETS)), st.data())
def test_annotations(tmp_path_factory, tool, data):
    root = tmp_path_factory.mktemp("case")
    name = data.draw(st.sampled_from([name for name, text in SETS[tool].items() if text]))
    text = SETS[tool][name]
    is_json = ".json" in name and data.draw(st.booleans())
    content = (
        json.dumps(changed(data.draw, json.loads(text)), default=str) if is_json else damaged(data.draw, text.encode())
    )
    write(root, SETS[tool] | {name: content})
    with suppress(UserError):
        for table in open_tables(Source(str(root)), data.draw(st.sampled_from(["train", "predict"])), root / ".cache"):
            for record in table.readable(range(len(table))):
                boxes = record.get("detections", ()) if isinstance(record, Remarked) else ()
                assert all(len(entry["bbox"]) == 4 and entry["label"] for entry in boxes)


@fuzz(60)
@given(
    st.lists(st.dictionaries(WORDS, st.text() | st.lists(st.integers()), max_size=3), min_size=1, max_size=4), st.data()
)
def test_any_json_comes_back_unchanged(tmp_path_factory, rows, data):
    ascii_only, indent = data.draw(st.booleans()), data.draw(st.sampled_from([None, 2]))
    lines = [json.dumps(row, ensure_ascii=ascii_only, indent=indent) for row in rows]
    content = "[" + ",".join(lines) + "]" if data.draw(st.booleans()) else "\n".join(lines)
    path = tmp_path_factory.mktemp("case") / "a.json"
    path.write_text(content, encoding=data.draw(st.sampled_from(["utf-8", "utf-8-sig"])))
    assert records(open_tables(Source(str(path)), "train", path.parent)) == rows


@fuzz(300)
@given(st.sampled_from(["JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF"]), st.data())
def test_images(format, data):
    sound = image_bytes(noise(6, 4), format)
    assert probe_image(Image(sound)) == (6, 4) and load_image(Image(sound)).shape == (4, 6, 3)
    image = Image(damaged(data.draw, sound))
    with suppress(RowError):
        width, height = probe_image(image)
        assert load_image(image).shape == (height, width, 3)


@fuzz(200)
@given(st.sampled_from(["mp4", "webm", "avi"]), st.data())
def test_videos(folder, ending, data):
    sound = Video(str(folder / f"v.{ending}"))
    assert len(probe_video(sound).times) == 26 and len(list(load_frames(sound, [0, 25]))) == 2
    video = Video(damaged(data.draw, (folder / f"v.{ending}").read_bytes()))
    with suppress(RowError):
        info = probe_video(video)
        assert info.times[0] == 0 and (info.times[1:] > info.times[:-1]).all() and info.duration > info.times[-1]
        shapes = [frame.shape for frame in load_frames(video, [0, len(info.times) - 1])]
        assert shapes == [(info.height, info.width, 3)] * 2
