"""A record is read only where it leaves one reading. Else each line that its remedy offers makes it pass."""

import json
import re

import pytest
import yaml
from chats import write_rows
from data_sets import attached, dataset
from media_files import numbered_frames, write_image, write_video
from test_layouts import CALL, TEXT, chat

from vl_lightning import DPO, GRPO, RowError, Source
from vl_lightning.data.layouts import RowReader
from vl_lightning.data.layouts.templates import Learned
from vl_lightning.data.row import Box, Turn

QA = {"question": "Q", "answer": "A"}
CLIP = {"video": "v.mp4", "question": "Q", "answer": "Blue"}
COLOURS = {"question": "Q", "options": ["red", "green", "blue"]}
KITE, BIRD = ({"role": "assistant", "content": text} for text in ("A kite", "A bird"))
ASKED = {"role": "user", "content": "Q"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("readings")
    write_image(folder / "a.png", 256, 256)
    write_image(folder / "wide.png", 2000, 100)
    write_video(folder / "v.mp4", numbered_frames(50), 5)
    return folder


@pytest.fixture(scope="module")
def read(folder):
    def read(record, takes="answers", predicting=False, **source):
        return RowReader(Source("rows", **source), folder, takes=takes, predicting=predicting)(record)

    return read


def texts(row):
    return ["".join(part for part in turn.parts if isinstance(part, str)) for turn in row.turns]


def pasted(remedy):
    return [yaml.safe_load(line) for line in re.findall(r"`((?:columns|ignore|prompt|answer): .*?)`", remedy)]


@pytest.mark.parametrize(
    ("keys", "lines", "answer"),
    [
        ({"A": "x", "B": "y", "C": None, "D": "z", "answer": "D"}, "A. x\nB. y\nD. z", "D"),
        ({"A": "", "B": "y", "D": "z", "w": 3, "answer": "z"}, "B. y\nD. z", "D"),
        ({"options": ["x", None, "z"], "answer": 2}, "A. x\nC. z", "C"),
        ({"options": {"B": "y", "A": "x"}, "answer": "x"}, "A. x\nB. y", "A"),
        ({"a0": "x", "a1": "y", "a2": "z", "answer": "2"}, "A. x\nB. y\nC. z", "C"),
        ({"Option 1": "x", "Option 2": "y", "Option 3": "z", "answer": 2}, "A. x\nB. y\nC. z", "B"),
        ({"opa": "cup", "opb": "jug", "answer": "Jug "}, "A. cup\nB. jug", "B"),
        ({"choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answer": "1"}, "A. x\nB. y", "A"),
        ({"choices": ["2", "4", "6"], "answer": 2}, "A. 2\nB. 4\nC. 6", "C"),
    ],
)
def test_every_option_is_shown_under_its_own_letter(keys, lines, answer, read):
    row = read({"question": "Q"} | keys)
    assert texts(row) == [f"Q\n{lines}", answer]
    assert "\n".join(f"{letter}. {text}" for letter, text in row.options.items()) == lines


@pytest.mark.parametrize(
    "answer", [["A", "C"], [2, 0], ["blue", "red"], "A, C", '["A", "C"]', "0,2", [1, 0, 1], [True, False, True]]
)
def test_several_right_options_are_one_answer(answer, read):
    row = read(COLOURS | {"answer": answer})
    assert (texts(row)[1], row.answers) == ("A, C", ())


@pytest.mark.parametrize("key", ["hint", "Context", "passage"])
def test_a_hint_is_in_the_question_once(key, read):
    assert texts(read(QA | {key: "On a string."}))[0] == "On a string.\nQ"
    assert texts(read(QA | {key: "On a string."}, prompt=f"{{question}} ({{{key}}})"))[0] == "Q (On a string.)"
    assert texts(read(QA | {key: "On a string."}, ignore=[key]))[0] == texts(read(QA | {key: ""}))[0] == "Q"


@pytest.mark.parametrize(
    "record",
    [
        CLIP | {"start": 5, "end": 7},
        CLIP | {"start_time": "00:00:05", "end_time": "0:07.0"},
        CLIP | {"Video Start": "5", "Video End": "7"},
        chat("<video>Q", "Blue", video="v.mp4", begin=5, stop=7),
        chat([{"type": "video", "video": "v.mp4", "start": 5, "end": 7}, TEXT], "Blue"),
        chat("<video>Q", "Blue", videos=[{"video": "v.mp4", "video_start": 5, "video_end": 7}]),
    ],
)
def test_a_clips_bounds_cut_its_video(record, read):
    row = read(record)
    assert (row.media[0].start, row.media[0].end, row.unused) == (5, 7, ())


def test_grounding_rows(read):
    row = {"video": "v.mp4", "query": "a jump", "spans": [[5, 6]]}
    assert texts(read(row, prompt="Find {query}.")) == ["Find a jump.", "From 5.0 to 6.0 seconds."]
    assert texts(read({"video": "v.mp4", "query": "a jump"}, predicting=True, prompt="Find {query}.")) == [
        "Find a jump."
    ]
    assert read({"video": "v.mp4", "query": "a jump", "start": 5, "end": 6}).turns == read(row).turns
    assert texts(read({"video": "v.mp4", "query": "Who jumps?"}, predicting=True)) == ["Who jumps?"]
    assert read(CLIP | {"video": [["a.png"] * 2], "sample_fps": 0.5}).media[0].fps == 0.5
    assert read(row | {"start": 4, "end": 8}).spans == ((5, 6),)


def test_boxes_within_one_pixel_are_fractions(read):
    box = [0.1, 0.2, 0.5, 0.8]
    assert read(chat("Q", "<bbox>", image="a.png", objects={"bbox": [box]})).turns[1].parts == (
        Box(tuple(box), 0, True),
    )
    detected = read({"image": "a.png", "detections": [{"bbox": box, "category": "kite", "text": "Hi"}]})
    ending = ', "label": "kite", "text": "Hi"}]'
    assert detected.turns[1].parts == ('[{"bbox_2d": ', Box(tuple(box), 0, True, True), ending)


@pytest.mark.parametrize(
    "keys",
    [
        {"question": "Q", "response_chosen": "A kite", "response_rejected": "A bird"},
        {"question": "Q", "output_1": "A bird", "output_2": "A kite", "preference": 2},
        {"question": "Q", "response_a": "A kite", "response_b": "A bird", "winner": "model_a"},
        {"question": "Q", "answer_0": "A bird", "answer_1": "A kite", "score_0": 1, "score_1": 2},
        {"question": "Q", "responses": ["A bird", "A toy", "A kite"], "ranks": [3, 2, 1]},
        {
            "question": "Q",
            "completions": [{"response": r, "score": s} for r, s in [("A toy", 3), ("A kite", 5), ("A bird", 1)]],
        },
        {"question": "Q", "chosen": ["A kite"], "rejected": [{"type": "text", "text": "A bird"}]},
        {"prompt": json.dumps([ASKED]), "chosen": json.dumps([KITE]), "rejected": repr([BIRD])},
        {
            "prompt": "Q",
            "chosen": json.dumps({"messages": [ASKED, KITE]}),
            "rejected": json.dumps({"messages": [ASKED, BIRD]}),
        },
    ],
)
def test_pairs_in_other_spellings(keys, read):
    row = read(keys, "pairs")
    assert (texts(row), texts(row.rejected)) == (["Q", "A kite"], ["Q", "A bird"])
    if "chosen" in keys:
        assert texts(read(keys, columns={"answer": "chosen"})) == ["Q", "A kite"]


def test_a_side_may_be_a_tool_call(read):
    call = {"from": "function_call", "value": json.dumps(CALL)}
    record = chat("Q", chosen=call, rejected={"from": "gpt", "value": "No"})
    for row in (read(record, "pairs"), read(record, columns={"answer": "chosen"})):
        assert row.turns[1] == Turn("assistant", (), (CALL,))


VERL = {"prompt": [ASKED], "reward_model": {"ground_truth": "kite"}}


@pytest.mark.parametrize(
    ("record", "takes", "kind", "answers"),
    [
        ({"question": "Q", "answer": ["red", "blue"]}, "answers", "answer is a list", ["red", '["red", "blue"]']),
        ({"image": "a.png", "caption": ["x", "y"]}, "answers", "answer is a list", ["x", '["x", "y"]']),
        ({"question": ["Q", "R"], "answer": "A"}, "answers", "question is a list", ["A", "A"]),
        (QA | {"label": 0}, "answers", "answer marked bad", ["A"]),
        (QA | {"is_correct": "No"}, "answers", "answer marked bad", ["A"]),
        (QA | {"sample_weight": 0}, "answers", "unread loss setting", ["A"]),
        (QA | {"response": "So"}, "answers", "two answers", ["So", "So\nA", "A"]),
        (QA | {"instruction": "Be brief."}, "answers", "unread text", ["A"] * 3),
        (QA | {"subtitles": "Hello."}, "answers", "unread text", ["A"] * 2),
        ({"question": "Q", "reply_1": "x", "reply_2": "y", "answer": 2}, "answers", "unread options", ["B", "2"]),
        ({"question": "Q", "options": ["B", "A"], "answer": "A"}, "answers", "answer names two options", ["A"]),
        ({"question": "Q", "options": [1, 0], "answer": 1}, "answers", "answer names two options", ["B"]),
        ({"question": "R", "answer": [ASKED, KITE]}, "answers", "two questions", ["A kite", json.dumps([ASKED, KITE])]),
        ({"image": "a.png", "question": " ", "answer": "A"}, "answers", "no question", ["A"]),
        ({"licence": "CC0", "sum": "1+1", "answer": "2"}, "answers", "no question", ["2"]),
        ({"video": "v.mp4", "end": 7, "A": "x", "B": "y", "answer": "y"}, "answers", "no question", ["B"]),
        ({"id": 1, "gt": "2", "Problem Text": "1+1"}, "answers", "unknown layout", ["2"]),
        ({"qa": {"q": "1+1", "a": "2"}}, "answers", "unknown layout", ["2"]),
        (VERL, "answers", "unread answer", ["kite"]),
        (CLIP | {"start": 130, "end": 140}, "answers", "clip outside the video", ["Blue"]),
        (CLIP | {"start": 5, "end": 7, "answer": "5 to 7"}, "answers", "clip or answer", ["5 to 7"] * 2),
        (CLIP | {"video": [["a.png"] * 2], "fps": 1}, "answers", "unread rate", ["Blue"] * 2),
        ({"prompt": "R", "chosen": [ASKED, KITE], "rejected": [ASKED, BIRD]}, "pairs", "two questions", ["A kite"]),
        (CLIP | {"timestamps": [5, 7]}, "answers", "unread clip", ["Blue"] * 2),
        (CLIP | {"start_frame": 5, "end_frame": 9}, "answers", "unread clip", ["Blue"]),
        ({"question": "Q", "chosen": "x", "rejected": ["y", "z"]}, "pairs", "several answers on a side", ["x"]),
        ({"question": "Q", "chosen": [KITE], "rejected": [BIRD] * 2}, "pairs", "several answers on a side", ["A kite"]),
        ({"question": "Q", "chosen": "x", "source": "web", "worse": "y"}, "pairs", "no rejected answer", ["x"]),
        (chat("Q", "two", solution="five"), "prompts", "two references", ["five", "two"]),
        (
            VERL | {"agent_name": "tool_agent", "extra_info": {"tools_kwargs": {"zoom": {}}}},
            "prompts",
            "tools not run",
            ["kite"],
        ),
    ],
)
def test_two_readings_are_refused_and_each_line_of_the_remedy_gives_one(record, takes, kind, answers, read):
    with pytest.raises(RowError) as refusal:
        read(record, takes)
    assert refusal.value.kind == kind
    assert [texts(read(record, takes, **source))[-1] for source in pasted(refusal.value.remedy)] == answers


@pytest.mark.parametrize(
    ("record", "options", "kind"),
    [
        (chat("<image>Q", "A", image=None), {}, "tag count mismatch"),
        ({"images": ["a.png"] * 2, "detections": [[1, 2, 30, 40]]}, {}, "boxes on several images"),
        ({"question": "Q", "output_1": "x", "output_2": "y", "preference": 2}, {}, "unread preference"),
        ({"question": "Q", "caption": "C"}, {"prompt": "{caption} {question}", "predicting": True}, None),
        (chat("", "A", image="a.png"), {}, "no question"),
        (QA | {"question": ""}, {"prompt": "Say: {question}"}, "missing key"),
        (QA | {"note_1": "S"}, {"columns": {"system": "note_2"}}, None),
        (QA | {"prefix": "S"}, {"columns": {"system": "prefx"}}, "missing key"),
        (COLOURS | {"answer": "E"}, {}, "answer is no option"),
        (COLOURS | {"answer": -1}, {}, "answer is no option"),
        (COLOURS | {"answer": -1}, {"predicting": True}, None),
        ({"question": "Q", "options": ["x", "y"], "answer": [0, 1]}, {}, "answer names two options"),
        (QA, {"prompt": "{question} Write it as {answer}."}, "prompt holds the answer"),
        ({"question": "Q", "gt": "A"}, {"system": "Say {gt}.", "columns": {"answer": "gt"}}, "prompt holds the answer"),
        ({"name": "A"}, {"prompt": "Is it {name}?", "answer": "{name:lower}"}, "prompt holds the answer"),
        ({"problem": "Q", "solution": "A"}, {"prompt": "{solution}", "takes": "prompts"}, "prompt holds the answer"),
        (QA | {"verdict": "Yes"}, {"prompt": "Is {answer} right?", "answer": "{verdict}"}, None),
        ({"prompt": [ASKED, KITE], "solution": "kite"}, {"takes": "prompts"}, "prefilled turn"),
        ({"prompt": [ASKED, KITE], "completion": [BIRD]}, {}, "prefilled turn"),
        (chat("Q", "It is", chosen="x", rejected="y"), {"takes": "pairs"}, "prefilled turn"),
        (chat("Q", "4", solution="4"), {"takes": "prompts"}, None),
        ({"question": "Q", "output_1": "x", "output_2": "y", "preference": 0}, {"takes": "pairs"}, "no preference"),
        ({"chosen": [ASKED, KITE], "rejected": [ASKED, BIRD, BIRD]}, {"takes": "pairs"}, "several answers on a side"),
        ({"video": "v.mp4", "query": "Q", "spans": [[1, 900]]}, {}, "span outside the video"),
        (chat([{"video": "v.mp4", "video_start": 5}, TEXT], spans=[[1, 2]]), {}, "span outside the clip"),
        (chat([{"video": "v.mp4", "video_end": 5}, TEXT], spans=[[4, 8]]), {}, "span outside the clip"),
        ({"image": "a.png", "detections": [[0.1, 0.1, 0.2, 0.2], [9, 9, 50, 50]]}, {}, "boxes in two units"),
        ({"image": "a.png", "detections": [{"bbox": [1, 2, 30, 40], "label": None}]}, {}, "box without a label"),
        ({"image": "a.png", "detections": [[1, 2, 30, 40]], "bbox_format": "xywh"}, {}, "unread box form"),
        ({"question": "Q", "answer": "0", "label": 0}, {}, None),
    ],
)
def test_other_refusals_and_their_harmless_neighbours(record, options, kind, read):
    if kind is None:
        assert read(record, **options).turns[-1].role == "assistant"
        return
    with pytest.raises(RowError) as refusal:
        read(record, **options)
    assert refusal.value.kind == kind


def test_a_chat_keeps_its_own_turns_and_says_so(read):
    record = {"messages": [{"role": "system", "content": "Mine"}, ASKED, KITE]}
    row = read(record, prompt="Other", system="{lacking}")
    assert texts(row) == ["Mine", "Q", "A kite"]
    assert [note.split("`")[1] for note in row.notes] == ["prompt", "system"]


def test_a_learned_prompt_applies_where_it_fits(read):
    def asked(record, prompt, **source):
        return texts(read(record, predicting=True, prompt=Learned(prompt), **source))

    assert asked({"image": "a.png"}, "Which leaf?", system=Learned("S")) == ["S", "Which leaf?"]
    assert asked({"image": "a.png", "question": "Q"}, "Which leaf?") == ["Q"]
    for question in ("Q", "Q Be brief."):
        assert asked({"question": question}, "{question} Be brief.", answer="{gt}", score_by="kind") == ["Q Be brief."]
    assert asked({"question": "Q"}, "{question} at {shop}") == asked(chat("Q"), "{question} Be brief.") == ["Q"]
    assert asked({"question": "Q"}, "Say: {question}", columns={"question": "problem"}) == ["Say: Q"]


def test_a_remedy_names_the_likely_key(models, folder):
    single = {
        "image": "a.png",
        "question": "Q",
        "gt_answer": "A kite",
        "answer_type": "open",
        "licence": "CC BY-SA 4.0",
    }
    pair = {"question": "Q", "bad": "x", "good": "y"}
    for record, model, columns in [
        (single, {}, {"answer": "gt_answer"}),
        (pair, {"objective": DPO()}, {"chosen": "good", "rejected": "bad"}),
    ]:
        path = write_rows(folder / "vague.jsonl", [record])
        [problem] = dataset(models(), path, model=model).problems.values()
        assert pasted(problem.remedy) == [{"columns": columns}]
        assert len(dataset(models(), {"path": path, "columns": columns}, model=model)) == 1


def test_rows_for_rewards(models, folder):
    calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    records = [
        VERL | {"images": [{"image": "a.png", "max_pixels": 16384}]},
        VERL | {"videos": [{"type": "video", "video": "v.mp4", "nframes": 4}]},
        {"messages": [ASKED, calling]},
        COLOURS | {"solution": "blue"},
        {"image": "wide.png", "question": "Q", "solution": "[1200, 30, 1800, 90]"},
        {"image": "wide.png", "question": "Q", "solution": [0.6, 0.3, 0.9, 0.9]},
    ]
    path = write_rows(folder / "prompts.jsonl", records)
    model = {"objective": GRPO(["exact_match"])}
    rows = dataset(models(), path, model=model)
    assert (rows.sample(0).media[0].grid, rows.sample(1).media[0].grid[0]) == ((1, 8, 8), 2)
    assert rows.sample(2).exchange.references == (f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>",)
    assert (rows.sample(3).exchange.references, rows.sample(3).exchange.options["C"]) == (("C",), "blue")
    assert [problem.kind for problem in rows.problems.values()] == ["boxes in other units"] * 2
    path = write_rows(folder / "boxes.jsonl", records[4:])
    converted, kept = (
        dataset(models(), {"path": path} | line, model=model) for line in pasted(rows.problems[4].remedy)
    )
    assert [converted.sample(number).exchange.references for number in range(2)] == [("[600, 300, 900, 900]",)] * 2
    assert kept.sample(0).exchange.references == ("[1200, 30, 1800, 90]",)


def test_an_empty_answer_is_not_learned_beside_others(models):
    assert dataset(models(), [chat("Q", " ", "R", "B")]).problems[0].kind == "empty answer"


def test_a_losss_setting_is_no_part_of_the_index_key(models):
    objectives = [DPO(beta=0.1), DPO(beta=0.5), GRPO(["number"]), GRPO(["format"])]
    keys = [attached(models(), [QA], {"objective": objective}).encoder.fingerprint for objective in objectives]
    assert keys[0] == keys[1] and len(set(keys)) == 3
