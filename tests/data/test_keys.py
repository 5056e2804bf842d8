"""Every key of a record is used, named as unused, or refused with a remedy that works."""

import base64
import json
import re
import shutil

import pytest
import yaml
from chats import write_rows
from commands import run_cli
from data_sets import attached, dataset, labelled_runs
from hypothesis import given, settings
from hypothesis import strategies as st
from media_files import image_bytes, noise, numbered_frames, write_image, write_video
from PIL import Image as Picture
from runs import fit
from test_layouts import CALL, TEXT, TOOL, chat, llava

import vl_lightning
from vl_lightning import RowError, Source, UserError
from vl_lightning.data.layouts import RowReader
from vl_lightning.data.row import Box, Image, Ref, Turn, Video
from vl_lightning.heads import Classification

PNG = image_bytes(noise())
BASE64 = base64.b64encode(PNG).decode()
QA = {"question": "Q", "answer": "A"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for name, size in [("a.png", (64, 64)), ("b.png", (64, 64)), ("wide.png", (512, 256))]:
        write_image(folder / name, *size)
    write_video(folder / "v.mp4", numbered_frames(40), 5)
    return folder


@pytest.fixture(scope="module")
def read(folder):
    return lambda record, **source: RowReader(Source("rows", **source), folder)(record)


def pasted(remedy):
    """The source settings that each line to paste in a remedy stands for."""
    return [yaml.safe_load(line) for line in re.findall(r"`((?:columns|ignore|prompt): .*?)`", remedy)]


@pytest.mark.parametrize("key", ["file_name", "image_path", "imgname", "image_1", "image_name", "Img Path", "picture"])
def test_common_names_for_an_image_are_read(key, read, folder):
    assert read({key: "a.png"} | QA).turns == read({"image": "a.png"} | QA).turns
    assert read({"video_path": "v.mp4"} | QA).media == [Video(str(folder / "v.mp4"))]


@pytest.mark.parametrize(
    "record",
    [
        {"image": BASE64} | QA,
        chat([{"type": "image", "base64": BASE64}, TEXT], "A"),
        chat([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, TEXT], "A"),
    ],
)
def test_base64_is_decoded(record, read):
    row = read(record)
    assert (row.turns[0].parts, row.unused) == ((Image(PNG), "Q"), ())


def test_images_named_in_the_text(read, folder):
    a, b = Image(str(folder / "a.png")), Image(str(folder / "b.png"))
    assert read(llava(("human", "1: <img>a.png</img>\nQ"), ("gpt", "A"))).turns[0].parts == ("1: ", a, "Q")
    assert read({"query": "What is <img>x</img>?"}).turns[0].parts == ("What is <img>x</img>?",)
    assert read({"question": "Q <image 2>", "image_1": "a.png", "image_2": "b.png"}).turns[0].parts == (a, "Q ", b)
    as_text = chat(json.dumps([{"type": "image", "image": "a.png"}, TEXT]), json.dumps([TEXT]))
    assert [turn.parts for turn in read(as_text).turns] == [(a, "Q"), ("Q",)]


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        ({"scan": "a.png"} | QA, "unread media"),
        ({"meta": {"photo": "a.png"}} | QA, "unread media"),
        ({"image": "a.png", "thumbnail": "b.png"} | QA, "unread media"),
        ({"image_id": "a.png", "question": "Q"}, "unread media"),
        ({"speech": "a.wav"} | QA, "audio file"),
        ({"candidates": ["A", "B"]} | QA, "unread options"),
        ({"max_pixels": 1000, "image": "a.png"} | QA, "unread size"),
        (chat([{"type": "video", "video": "v.mp4", "total_pixels": 9}], "A"), "unread size"),
        ({"messages": [{"role": "user", "content": "Q", "images": ["a.png"]}]}, "unread media"),
        (
            {"messages": [*chat("Q")["messages"], {"role": "assistant", "content": "A", "toolCalls": [CALL]}]},
            "unread tool call",
        ),
        (
            {"messages": [*chat("Q")["messages"], {"role": "assistant", "content": "A", "train": False}]},
            "unread loss setting",
        ),
        (chat("Q", "A", label=False), "answer marked bad"),
        (llava(("human", "Q"), ("gpt", "A"), kto_tag="False"), "answer marked bad"),
        ({"prompt": chat("Q")["messages"], "completion": "A", "label": False}, "answer marked bad"),
        (chat("Hi", "Hello", "Q", chosen={"role": "assistant", "content": "4"}, rejected="5"), "unread preference"),
        ({"prompt": "Q", "chosen": "4", "rejected": "5"}, "unread preference"),
        (chat("Hi", "Hello", "Q", solution="4"), "unread answer"),
        ({"question": "Q", "answers": ["1 May"], "answer": {"text": "1 May", "start": 3}}, "two kinds of answer"),
        ({"query": {"en": "Q", "fr": "Q ?"}, "answer": "A"}, "question is an object"),
    ],
)
def test_what_could_change_a_row_is_refused_and_each_remedy_works(record, kind, read):
    with pytest.raises(RowError) as refusal:
        read(record)
    assert refusal.value.kind == kind and pasted(refusal.value.remedy)
    for source in pasted(refusal.value.remedy):
        row = read(record, **source)
        if "image" in source.get("columns", {}):
            assert row.media
        if kind in ("unread preference", "unread answer") and "columns" in source:
            assert row.turns[-1] == Turn("assistant", ("4",))


def test_harmless_keys_are_named(read):
    extra = {"source": "x", "width": 64, "image_organ": "HEAD", "url": "https://example.invalid/1.jpg", "label": True}
    row = read({"image": "a.png", "file_name": "old/a.png"} | extra | QA)
    assert (row.turns, row.unused) == (read({"image": "a.png"} | QA).turns, ("file_name", *extra))
    assert read({"messages": [{"role": "user", "content": [TEXT | {"lang": "en"}], "name": "x"}]}).unused == (
        "messages.name",
        "messages.content.lang",
    )
    paired = read(chat("Q", "4", rejected_response="5"))
    assert paired.turns[-1].parts == ("4",) and "only the chosen one is learned" in paired.notes[0]


def test_check_and_fit_name_unused_keys_once_for_each_source(models, tmp_path, capsys):
    sources = [write_rows(tmp_path / f"{name}.jsonl", [QA | {key: 1}] * 3) for name, key in ["ax", "by"]]
    checked = run_cli("check", "--model.name_or_path", models(), "--data.train", json.dumps(sources))
    fit(models(), sources, tmp_path / "run")
    for out in (checked.out, capsys.readouterr().out):
        assert re.findall("unused keys in (.*)", out) == ["a: x", "b: y"]


def test_a_head_owns_its_field_and_must_find_it(models, tmp_path):
    (tmp_path / "rows.csv").write_text("Question,Answer,Label\nQ,A,false\n")
    heads = {"heads": {"good": Classification(["false", "true"], field="Label")}}
    rows = dataset(models(), str(tmp_path / "rows.csv"), model=heads)
    assert (rows.sample(0).targets, rows.unused) == ({"good": "false"}, {"rows": set()})
    train = write_rows(tmp_path / "other.jsonl", [QA | {"grade": 1}])
    with pytest.raises(UserError, match="'good' finds no target in data.train.*grade"):
        fit(models(), train, tmp_path / "run", heads)


@pytest.mark.parametrize(
    "answer", [{"total": "5", "tax": None}, [], [{"type": "text", "bbox": [1, 2], "text": "Tea"}], [{"role": "cook"}]]
)
def test_json_answers_are_learned_as_written(answer, read):
    for record in ({"question": "Q", "answer": answer}, chat("Q", answer)):
        row = read(record)
        assert (row.turns[1].parts, row.unused, row.notes) == ((json.dumps(answer),), (), ())


def test_only_arrows_nulls_go_and_that_is_said(models, tmp_path):
    import pyarrow.parquet

    records = [{"question": "Q", "answer": answer} for answer in ({"a": 1}, {"b": 2})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "rows.parquet")
    rows = dataset(models(), str(tmp_path / "rows.parquet"))
    assert rows.sample(0).row.turns[1].parts == ('{"a": 1}',)
    assert [count for note, count in rows.notes.items() if "null values" in note] == [2]


@pytest.mark.parametrize(
    "keys",
    [
        {"choices": ["kettle", "cup"], "answer": 1},
        {"choices": ["kettle", "cup"], "answer": 1.0},
        {"choices": ["kettle", "cup"], "answer": "(b)"},
        {"options": "['kettle', 'cup']", "answer": "cup"},
        {"options": ["A. kettle", "B. cup"], "answer": "B"},
        {"A": "kettle", "B": "cup", "C": None, "answer": "B"},
        {"option_1": "kettle", "option_2": "cup", "answers": ["cup"]},
        {"question": "Q\nA. kettle\nB. cup", "choices": ["kettle", "cup"], "answer": 1},
    ],
)
def test_options_are_shown_and_a_letter_is_learned(keys, read):
    row = read({"question": "Q"} | keys)
    assert ([turn.parts for turn in row.turns], row.unused) == ([("Q\nA. kettle\nB. cup",), ("B",)], ())


@pytest.mark.parametrize("keys", [{"choices": ["x", "y"], "answer": 2}, {"choices": ["1", "2"], "answer": "1"}])
def test_a_number_that_may_count_from_1_is_refused(keys, read):
    with pytest.raises(RowError, match="one of the letters A, B"):
        read({"question": "Q"} | keys)


def test_an_answer_that_is_no_option_is_noted(read):
    row = read({"question": "Q", "choices": ["x", "y"], "answer": "n/a"})
    assert row.turns[1].parts == ("n/a",) and "none of the options" in row.notes[0]


def test_sizes_on_parts_and_rows_are_applied(models, folder):
    records = [
        chat([{"type": "image", "image": "wide.png", "resized_height": 128, "resized_width": 128}], "A"),
        chat([{"type": "image", "image": "a.png", "min_pixels": 512**2}], "A"),
        chat([{"type": "video", "video": "v.mp4", "nframes": 4}], "A"),
        chat([{"type": "video", "video": ["a.png"] * 4, "sample_fps": 0.5}], "A"),
        chat("<image>Q", "A", images=["wide.png"], chat_template_kwargs={"max_pixels": 128**2}),
    ]
    rows = dataset(models(), write_rows(folder / "sizes.jsonl", records))
    resized, enlarged, counted, listed, capped = (rows.sample(number).media[0] for number in range(5))
    assert (resized.grid, enlarged.grid, capped.grid) == ((1, 8, 8), (1, 32, 32), (1, 4, 10))
    assert (counted.grid[0], listed.times, rows.unused) == (2, [1.0, 5.0], {"sizes": set()})


def test_other_spellings_of_system_turns_pairs_objects_and_calls(read, folder):
    brief = read({"system": "Be brief."} | QA).turns
    assert read({"system_prompt": "Be brief."} | QA).turns == brief
    assert read(chat("Q", "A", system=[{"text": "Be brief."}])).turns == brief
    assert read({"system": "Be brief.", "conversation": [{"human": "Q", "assistant": "A"}]}).turns == brief
    objects = [{"caption": "cup", "bbox": [1, 2, 3, 4], "bbox_type": "real", "image": 0}]
    boxed = read({"query": "Find <ref-object>", "response": "<bbox>", "images": ["a.png"], "objects": objects})
    assert (boxed.turns[0].parts[-1], boxed.turns[1].parts, boxed.unused) == (Ref("cup"), (Box((1, 2, 3, 4)),), ())
    flat = {"messages": [*chat("Q", "Wait")["messages"], {"role": "tool_call"} | CALL]}
    assert read(flat).turns[1] == Turn("assistant", ("Wait",), (CALL,))
    typed = [{"type": "reasoning", "value": "Hm"}, {"type": "tool_call", "value": json.dumps(CALL)}]
    assert read(chat("Q", typed)).turns[1] == Turn("assistant", (), (CALL,), "Hm")
    used = [{"type": "tool_use", "id": "1", "name": "zoom", "input": {"by": 2}}]
    assert read(chat("Q", used)).turns[1] == Turn("assistant", (), (CALL,))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_a_turn_split_by_loss_scale_is_one_turn_with_two_weights(family, models, tmp_path):
    pieces = [("<think>\nGreet.\n</think>\n", 0), ("Hello", 2)]
    turns = [{"role": "assistant", "content": text, "loss_scale": scale} for text, scale in pieces]
    data = attached(models(family), write_rows(tmp_path / "r.jsonl", [{"messages": chat("Hi")["messages"] + turns}]))
    sample, tokenizer = data.dataset("train").sample(0), data.encoder.chat.tokenizer
    assert tokenizer.decode(sample.input_ids).count("assistant") == 1
    assert (labelled_runs(sample, tokenizer), set(sample.weights)) == (["Hello<|im_end|>\n"], {0, 2})


def test_text_beside_an_image_is_the_caption_in_training(models, folder, tmp_path):
    record = {"image": str(folder / "a.png"), "text": "x^2"}
    path = write_rows(tmp_path / "rows.jsonl", [record])

    def predicted(base, **options):
        rows = attached(base, None, predict=path, **options).dataset("predict")
        return [turn.parts[-1] for turn in rows.sample(0).row.turns], list(rows.notes)

    module = fit(models(), path, tmp_path / "run")
    assert module.data.dataset("train").sample(0).row.turns[1].parts == ("x^2",)
    assert predicted(models()) == (["x^2"], ["`text` is taken as the question; if it is the caption, set `prompt`"])
    assert predicted(models(), prompt="Read it.") == (["Read it.", "x^2"], [])
    assert predicted(tmp_path / "run/adapter") == (["Describe this image.", "x^2"], [])
    assistant = vl_lightning.load(tmp_path / "run/adapter", device="cpu")
    asked = assistant.ask("Describe this image.", record["image"], max_new_tokens=4)
    assert assistant.predict(record, max_new_tokens=4)["prediction"] == asked


def test_a_list_written_as_text_is_noted(read):
    assert "is learned as written" in read({"question": "Q", "answer": "['a', 'b']"}).notes[0]


def test_templates_and_dotted_columns(read):
    record = {"Shop": {"name": "Bo", "photo": "a.png"}, "question": "Q", "choices": ["x", "y"], "fields": {"n": "AB"}}
    source = {"prompt": '{question} at {shop.name}? Say {"n": 1}\n{choices}', "answer": "{fields.n:lower}"}
    row = read(record, **source, system="In {shop.name}.", columns={"image": "shop.photo"})
    assert [turn.parts[-1] for turn in row.turns] == ["In Bo.", 'Q at Bo? Say {"n": 1}\nA. x\nB. y', "ab"]
    assert (len(row.media), row.unused) == (1, ())
    with pytest.raises(RowError, match="`prompt` needs 'qestion'.*Did you mean 'question'"):
        read(record, prompt="{qestion}")


@pytest.mark.parametrize("record", [{"prefix": "Read it.", "suffix": "Tea"}, {"transcript": "Tea"}])
def test_nothing_to_learn_names_the_keys_and_its_remedy_works(record, models, folder):
    path = write_rows(folder / "vague.jsonl", [{"image": "a.png"} | record])
    [problem] = dataset(models(), path).problems.values()
    assert all(key in problem.detail for key in record)
    source = {key: value for line in pasted(problem.remedy) for key, value in line.items()}
    assert dataset(models(), {"path": path} | source).sample(0).row.turns[1].parts == ("Tea",)


def test_other_refusals_name_their_cause(models, folder, read, monkeypatch, tmp_path):
    import pillow_heif

    with pytest.raises(RowError, match="has no `objects`"):
        read(chat("Find it.", "<bbox>", image="a.png"))
    assert read(chat("Find it.", "<bbox>1</bbox>", image="a.png")).turns[1].parts == ("<bbox>1</bbox>",)
    with pytest.raises(RowError, match="Nest the frames"):
        read(chat("<video>Q", "A", video=["a.png"] * 4))
    pillow_heif.from_pillow(Picture.new("RGB", (48, 32))).save(tmp_path / "p.heic")
    records = [{"image": str(tmp_path / "p.heic")} | QA]
    assert dataset(models(), records).sample(0).media[0].size == (48, 32)
    monkeypatch.setattr("vl_lightning.data.media.image_files.find_spec", lambda name: None)
    assert "pillow-heif" in dataset(models(), records).problems[0].remedy


def test_a_base_models_template_is_refused(models, tmp_path):
    base = shutil.copytree(models(), tmp_path / "base")
    (base / "chat_template.jinja").write_text("{% for part in messages %}{{ part.text }}{% endfor %}")
    with pytest.raises(UserError, match="no chat template.*data.processor_path"):
        dataset(base, [QA])
    assert len(dataset(base, [QA], processor_path=models())) == 1


VALID = [
    {"id": 1, "image": "a.png", "question": "Q", "choices": ["x", "y"], "answer": 1, "system": "S"},
    {"video": "v.mp4", "instruction": "Q", "input": "x", "output": "A", "history": [["R", "B"]]},
    chat(
        "<image>Q<ref-object>",
        "<bbox>",
        images=["a.png"],
        objects={"ref": ["x"], "bbox": [[0, 1]], "bbox_type": "norm1"},
    ),
    chat([{"type": "video", "video": "v.mp4", "fps": 1, "video_start": 1, "max_pixels": 99}, TEXT], [TEXT]),
    chat([{"type": "image_url", "image_url": {"url": "a.png"}}], "A", chat_template_kwargs={"max_pixels": 99}),
    llava(("human", "Q"), ("function_call", CALL), ("observation", "ok"), ("gpt", "A"), tools=[TOOL]),
    {
        "messages": [
            *chat("Q")["messages"],
            {
                "role": "assistant",
                "content": "A",
                "reasoning_content": "Hm",
                "loss_weight": 2,
                "tool_calls": [{"function": CALL}],
            },
        ]
    },
    {"images": [{"bytes": PNG}], "texts": [{"user": "Q", "assistant": "A"}]},
    {"video": "v.mp4", "query": "Q", "spans": [{"start": 1, "end": 2}]},
    {"question": "Q", "answers": [{"answer": "a"}, {"answer": "b"}]},
]


def key_paths(value, path=()):
    """Of the keys that are structure. Inside a tool's description or arguments they are the user's text."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from [(*path, key)] * isinstance(key, str)
        if key not in ("tools", "arguments"):
            yield from key_paths(item, (*path, key))


def renamed(value, path, name):
    if isinstance(value, list):
        return [renamed(item, path[1:], name) if place == path[0] else item for place, item in enumerate(value)]
    if len(path) == 1:
        return {name if key == path[0] else key: item for key, item in value.items()}
    return value | {path[0]: renamed(value[path[0]], path[1:], name)}


@pytest.mark.parametrize("record", VALID)
@settings(max_examples=6, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(["x{}", "{}_v2", "my_{}", "{} "]) | st.text("xyz_", min_size=2, max_size=6))
def test_a_renamed_key_changes_nothing_or_is_named_or_refused(read, record, form):
    before = read(record)
    assert before.unused == ()
    for path in key_paths(record):
        name = form.format(path[-1])
        try:
            after = read(renamed(record, path, name))
        except RowError:
            continue
        is_same = (after.turns, after.tools) == (before.turns, before.tools)
        is_shown = any(name in part for turn in after.turns for part in turn.parts if isinstance(part, str))
        assert is_same or is_shown or any(key.endswith(name) for key in after.unused), (path, after)
