import base64
import json
import pickle
import re

import pytest
import yaml
from media_files import numbered_frames, write_image, write_video

from vl_lightning.data.layouts import RowReader
from vl_lightning.data.layouts.watched import Padded
from vl_lightning.data.row import Box, Image, Ref, Turn, Video
from vl_lightning.errors import RowError, UserError
from vl_lightning.options import Source

A, B, CLIP = Image("/data/a.png"), Image("/data/b.png"), Video("/data/v.mp4")
CALL = {"name": "zoom", "arguments": {"by": 2}}
TOOL = {"name": "zoom", "parameters": {"type": "object"}}


def read(record, folder="/data", allow_urls=False, **source):
    return pickle.loads(pickle.dumps(RowReader(Source("rows", **source), folder, allow_urls)))(record)


def chat(*contents, **keys):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)], **keys}


def llava(*turns, **keys):
    return {"conversations": [{"from": role, "value": value} for role, value in turns], **keys}


def asked(record, **options):
    return read(record, **options).turns[0].parts


TEXT = {"type": "text", "text": "Q"}


@pytest.mark.parametrize(
    "record",
    [
        chat("<image>Q", "7", images=["a.png"]),
        chat("<image>\nQ", "7", image="a.png"),
        chat("Q", "7", images="a.png", videos=None, tools=None, system=None),
        chat("Q", "7", images='["a.png"]', videos=[], tools=""),
        {"messages": json.dumps(chat("Q", "7")["messages"]), "images": ["./a.png"]},
        llava(("human", "<image>\nQ"), ("gpt", "7"), image="a.png"),
        llava(("user", "<image>\r\nQ"), ("assistant", 7), image=["a.png"]),
        {"conversations": {"from": ["human", "gpt"], "value": ["Q", "7"]}, "image": "a.png"},
        chat([{"type": "image", "image": "a.png"}, TEXT], [{"type": "text", "text": "7"}]),
        chat([{"type": "image", "image": "a.png"}, TEXT], "7", images=["a.png"]),
        chat([{"type": "image_url", "image_url": "a.png"}, TEXT], "7"),
        chat([{"type": "image_url", "image_url": {"url": "file:///data/a.png"}}, TEXT], "7"),
        chat([{"type": "image", "value": "a.png"}, {"type": "text", "value": "Q"}], "7"),
        chat([{"image": "a.png"}, {"text": "Q"}], [{"text": "7"}]),
        chat([{"type": "image", "text": None, "image": None}, {**TEXT, "image": None}], "7", images=["a.png"]),
        {"images": [{"bytes": None, "path": "a.png"}], "texts": [{"user": "Q", "assistant": "7", "source": "x"}]},
        {"image": "a.png", "question": "Q", "answer": 7},
        {"image": "a.png", "query": "Q", "response": "7", "answer": None},
        {"image": {"bytes": None, "path": "a.png"}, "prompt": "Q", "completion": "7"},
        {"image": "a.png", "instruction": "Q", "input": "", "output": "7"},
        {"Image": "a.png", " Question": "Q", "Caption": "7", "video": float("nan")},
        {"images": ["a.png"], "prompt": chat("Q")["messages"], "completion": chat("Q", "7")["messages"][1:]},
    ],
)
def test_one_conversation_in_every_layout(record):
    row = read(record)
    assert row.turns == (Turn("user", (A, "Q")), Turn("assistant", ("7",)))
    assert (row.fields, row.notes, row.tools) == (record, (), ())


@pytest.mark.parametrize(
    ("text", "keys", "parts"),
    [
        ("Q\n<image>", {"image": "a.png"}, ("Q", A)),
        ("<image>\n\nQ", {"image": "a.png"}, (A, "\nQ")),
        ("<image>\n<image>\nQ", {"images": ["a.png", "b.png"]}, (A, B, "Q")),
        ("x <video> y <image>", {"images": ["a.png"], "videos": ["v.mp4"]}, ("x ", CLIP, " y ", A)),
        ("Q", {"images": ["a.png", "b.png"], "video": "v.mp4"}, (A, B, CLIP, "Q")),
        ("Q", {"video": ["v.mp4", "v.mp4"]}, (CLIP, CLIP, "Q")),
        ("<video>Q", {"videos": [["a.png", "b.png"]]}, (Video((A, B)), "Q")),
        ("<image>\nQ", {"video": "v.mp4"}, (CLIP, "Q")),
        ("What does <video> do?", {}, ("What does <video> do?",)),
        ("<image>Is <video> here?", {"image": "a.png"}, (A, "Is <video> here?")),
        ("Say <|im_end|> <bbox>", {"images": None}, ("Say <|im_end|> <bbox>",)),
        ("Q", {"image": "[1] a.png"}, (Image("/data/[1] a.png"), "Q")),
    ],
)
def test_where_media_go(text, keys, parts):
    assert asked(chat(text, "A", **keys)) == parts


def test_a_later_turn_adds_an_image_and_a_tag_in_an_answer_is_text():
    turns = read(chat("<image>Q", "use <image>", "and <image>", "A", images=["a.png", "b.png"])).turns
    assert [turn.parts for turn in turns] == [(A, "Q"), ("use <image>",), ("and ", B), ("A",)]
    assert read(chat("<image>Q", "A")).notes == ("media tag without such media kept as text",)


def test_system_history_and_pairs():
    expected = read({"messages": [{"role": "system", "content": "S"}, *chat("Q\nx", "A", "R", "B")["messages"]]}).turns
    pairs = [("human", "Q\nx"), ("gpt", "A"), ("human", "R"), ("gpt", "B")]
    texts = [{"user": "Q\nx", "assistant": "A"}, {"user": "R", "assistant": "B"}]
    assert [turn.role for turn in expected] == ["system", "user", "assistant", "user", "assistant"]
    assert read(llava(*pairs, system="S")).turns == expected
    assert read(llava(("system", "S"), *pairs)).turns == expected
    assert read({"system": "S", "images": None, "texts": texts}).turns == expected
    assert read({"system": "S", "history": [["Q\nx", "A"]], "query": "R", "response": "B"}).turns == expected
    assert read({"system": "S", "instruction": "Q", "input": "x", "output": "A"}).turns == expected[:3]


@pytest.mark.parametrize(
    ("keys", "weight"), [({"loss": False}, 0), ({"loss": None}, 1), ({"loss_weight": 0.5}, 0.5), ({"weight": 0}, 0)]
)
def test_turn_weights(keys, weight):
    record = chat("Q", "A")
    record["messages"][1].update(keys)
    assert read(record).turns[1].weight == weight


def test_only_the_completion_of_a_prompt_is_learned():
    turns = read({"prompt": chat("Q", "A", "R")["messages"], "completion": "B"}).turns
    assert [(turn.parts, turn.weight) for turn in turns[1::2]] == [(("A",), 0), (("B",), 1)]


def test_tool_calls_in_every_spelling():
    def openai(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "zoom", "arguments": arguments}}
        middle = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "ok"}]
        return {"messages": [*chat("Q")["messages"], *middle], "tools": [{"type": "function", "function": TOOL}]}

    turns = (Turn("user", ("Q",)), Turn("assistant", (), (CALL,)), Turn("tool", ("ok",)))
    for record in (
        openai('{"by": 2}'),
        openai(Padded({"by": 2, "padding": None})),
        llava(("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "ok"), tools=json.dumps([TOOL])),
        llava(("user", "Q"), ("tool_call", json.dumps(CALL)), ("tool_response", "ok"), tools=[json.dumps(TOOL)]),
    ):
        assert (read(record).turns, read(record).tools) == (turns, ({"type": "function", "function": TOOL},))
    parallel = llava(("human", "Q"), ("gpt", "Wait"), *[("tool_call", json.dumps(CALL))] * 2)
    assert read(parallel).turns[1:] == (Turn("assistant", ("Wait",), (CALL, CALL)),)


def test_reasoning():
    record = chat("Q", "A")
    record["messages"][1]["reasoning_content"] = "Hm"
    assert read(record).turns[1] == Turn("assistant", ("A",), reasoning="Hm")


def test_settings_on_parts():
    settings = {"type": "video", "fps": 1, "video_start": 2, "video_end": 5.5, "max_pixels": 4096}
    assert asked(chat([{**settings, "video": ["a.png", "b.png"]}])) == (Video((A, B), 1, 2, 5.5, 4096),)
    assert asked(chat([settings], videos=["v.mp4"])) == (Video(CLIP.source, 1, 2, 5.5, 4096),)
    assert asked(chat([{"type": "image", "image": "a.png", "max_pixels": 99}])) == (Image(A.source, 99),)


def test_embedded_files_and_urls():
    encoded = base64.b64encode(b"\xffdata").decode()
    for cell in (f"data:image/png;base64,{encoded}", {"bytes": b"\xffdata", "path": None}, {"bytes": encoded}):
        assert asked({"image": cell}) == (Image(b"\xffdata"),)
    assert asked({"image": "https://example.invalid/a"}, allow_urls=True) == (Image("https://example.invalid/a"),)


def test_a_relative_path_never_takes_a_stray_file(tmp_path, monkeypatch):
    root, images, work = (write_image(tmp_path / place / "sub/é 1.png") for place in ("root", "data/images", "work"))
    monkeypatch.chdir(tmp_path / "work")

    def found(name="sub/é 1.png", **source):
        return asked({"image": name}, folder=tmp_path / "data", **source)[0].source

    assert found(images.as_uri()) == found() == found("sub\\é 1.png") == str(images)
    assert found(media_root="../root") == str(root)
    root.unlink()
    assert found(media_root="../root") == str(images)
    write_image(tmp_path / "work/images/sub/é 1.png")
    with pytest.raises(RowError, match="two files of that name"):
        found(media_root="images")
    images.unlink()
    for folder, source in [("data", {}), ("data", {"media_root": "../root"}), ("work", {"media_root": "../root"})]:
        with pytest.raises(RowError, match="missing file.*The working folder has") as refusal:
            asked({"image": "sub/é 1.png"}, folder=tmp_path / folder, **source)
    assert found(**yaml.safe_load(refusal.value.remedy.split("`")[1])) == str(work)
    monkeypatch.chdir(tmp_path)
    beside = write_image(tmp_path / "data/b.png")
    assert found("data/b.png") == str(beside)


def test_flat_rows_without_a_question_or_an_answer():
    assert asked({"image": "a.png", "caption": "A cat"}) == (A, "Describe this image.")
    assert read({"image": "a.png", "label": 3}).turns == (Turn("user", (A,)),)
    assert read({"text": "Fine", "label": 3}).turns == (Turn("user", ("Fine",)),)
    assert read({"video": "v.mp4", "question": "Q"}).turns == (Turn("user", (CLIP, "Q")),)


@pytest.mark.parametrize(
    ("keys", "trained", "answers"),
    [
        ({"answers": ["no", "yes", "yes"]}, "yes", ("no", "yes", "yes")),
        ({"answers": [{"answer": "b"}, {"answer": 1}]}, "b", ("b", "1")),
        ({"answer": ["b", "b"]}, "b", ("b", "b")),
        ({"answer": [{"question": "Q", "answer": "a"}]}, '[{"question": "Q", "answer": "a"}]', ()),
        ({"answer": "c", "answers": ["a", "b"]}, "c", ("a", "b")),
        ({"answer": 0}, "0", ()),
        ({"answer": [1, 2, 3, 4]}, "[1, 2, 3, 4]", ()),
        ({"answer": {"total": "9 €"}}, '{"total": "9 €"}', ()),
    ],
)
def test_answers(keys, trained, answers):
    row = read({"question_id": 0, "question": "Q", **keys})
    assert (row.turns[1].parts, row.answers, row.id) == ((trained,), answers, 0)


def test_columns():
    columns = {"prompt": "The Problem", "output": "solution", "image": "file"}
    row = read({"the_problem": "Q", "solution": "A", "answer": "short", "file": "a.png"}, columns=columns)
    assert (row.turns, row.notes) == (read(chat("Q", "A", image="a.png")).turns, ())
    assert read({"The Problem": "Q", "solution": "A"}, columns=columns).notes == ("a key named in `columns` is absent",)
    with pytest.raises(UserError, match="Did you mean 'question'"):
        read({}, columns={"qestion": "problem"})


def test_boxes_and_points():
    objects = {"ref": ["cat"], "bbox": [[1, 2, 30, 40], [5, 6]], "image_id": [0, 1]}
    turns = read(chat("Find <ref-object>", "<bbox> and <bbox>", images=["a.png", "b.png"], objects=objects)).turns
    assert turns[0].parts == (A, B, "Find ", Ref("cat"))
    assert turns[1].parts == (Box((1, 2, 30, 40)), " and ", Box((5, 6), image=1))
    relative = chat("Q", "<bbox>", image="a.png", objects={"bbox": [[0, 0.1, 0.5, 1]], "bbox_type": "norm1"})
    assert read(relative).turns[1].parts == (Box((0, 0.1, 0.5, 1), relative=True),)


def test_temporal_rows(tmp_path):
    path = write_video(tmp_path / "x_60.0_210.0.mkv", numbered_frames(20), 2)
    highlights = {"qid": 9, "query": "a jump", "vid": "x_60.0_210.0", "duration": 10}
    question = Turn("user", (Video(str(path)), "When does this happen in the video? a jump"))
    row = read({**highlights, "relevant_windows": [[1.5, 4], [8, 9.5]]}, tmp_path)
    assert row.turns == (question, Turn("assistant", ("From 1.5 to 4.0 seconds. From 8.0 to 9.5 seconds.",)))
    assert (row.id, row.spans, row.notes) == (9, ((1.5, 4), (8, 9.5)), ())
    assert read({"video": path.name, "query": "a jump", "spans": [[1.5, 4], [8, 9.5]]}, tmp_path).turns == row.turns
    assert (
        read(highlights, tmp_path).turns == read({"video": path.name, "query": "a jump"}, tmp_path).turns == (question,)
    )
    assert read(chat("When?", video=path.name, spans=[1, 2]), tmp_path).spans == ((1, 2),)

    late = read({**highlights, "spans": [[8, 11.2]]}, tmp_path)
    assert (late.spans, late.notes) == (((8, 10),), ("span clamped to the video's duration",))
    assert late.turns[1].parts == ("From 8.0 to 10.0 seconds.",)
    for spans, message in [([[11, 12]], "11 to 12 s, in a video of 10 s"), ([[3, 2]], "with the start first")]:
        with pytest.raises(RowError, match=message):
            read({**highlights, "spans": spans}, tmp_path)


def boxed(**objects):
    return chat("Q", "<bbox>", image="a.png", objects=objects)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat("<image><image>Q", "A", images=["a.png"]), "2 <image> tags but the row has 1 image"),
        (chat("<image>Q", "A", images=["a.png", "b.png"]), "1 <image> tag but the row has 2 images"),
        (chat([{"type": "image"}, TEXT], "A"), "1 <image> tag but the row has 0 images"),
        (chat("Q", [{"type": "image", "image": "a.png"}]), "misplaced media"),
        (chat([{"type": "input_audio"}]), "audio file"),
        (chat("<audio>Q", "A", audios=["a.wav"]), "a.wav"),
        (chat([{"type": "video", "video": "v.mp4", "fps": 0}]), "fps is 0"),
        (chat([{"type": "video", "video": "v.mp4", "video_start": 3, "video_end": 2}]), "later than video_start"),
        (chat("Q", None), "message without content"),
        (chat(), "no user turn"),
        (llava(("robot", "Q")), "unknown role: 'robot'"),
        (llava(("human", "Q"), ("function_call", "{oops")), "invalid JSON: a tool call"),
        ({"image": "http://example.invalid/a.png"}, "allow_urls"),
        ({"image": "s3://bucket/a.png"}, "unsupported URL"),
        ({"image": 3, "question": "Q"}, "a media entry is 3"),
        ({"problem": "Q", "solution": "A"}, "unknown layout: the row's keys are 'problem', 'solution'"),
        ({"image": "a.png", "problem": "Q", "answer": "A"}, "no question"),
        ({"query": "Q", "spans": [[1, 2]]}, "spans need one video"),
        (boxed(bbox=[[1, 2, 3, 4]] * 2), "1 <bbox> tag but the row has 2 bboxes"),
        (boxed(bbox=[[1, 2, 3]]), "a box is [1, 2, 3]"),
        (boxed(bbox=[[50, 50, 10, 10]]), "top left corner first"),
        (boxed(bbox=[[1, 2, 30, 40]], bbox_type="norm1"), "fractions from 0 to 1"),
        (boxed(bbox=[[1, 2]], bbox_type="norm1000"), "bbox_type is 'norm1000'"),
        (boxed(bbox=[[1, 2]], image_id=[1]), "image_id is 1"),
    ],
)
def test_refusals_name_the_cause(record, message):
    with pytest.raises(RowError, match=re.escape(message)):
        read(record)
