"""Records of queries and documents: every key is used, named as unused, or refused."""

import os

import pytest
from media_files import image_bytes, noise, write_image
from PIL import Image as Picture

from vl_lightning import Contrastive, RowError, Source, VLDataModule, VLModule
from vl_lightning.data.layouts.items import INSTRUCTION, NAME_AS_TEXT
from vl_lightning.data.layouts.matches import MatchReader
from vl_lightning.data.row import Video

PNG = image_bytes(noise())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("items")
    for seed, name in enumerate(["a.png", "b.png", "my scan.png"]):
        write_image(folder / name, seed=seed)
    pages = [Picture.fromarray(noise(seed=seed)) for seed in range(3)]
    pages[0].save(folder / "book.pdf", save_all=True, append_images=pages[1:])
    return folder


def shown(row):
    """Its last turn as a text, with each file in brackets."""

    def name(part):
        if isinstance(part, str):
            return part
        file = os.path.basename(part.source) if isinstance(part.source, str) else type(part.source).__name__
        return f"[{'video ' if isinstance(part, Video) else ''}{file}{getattr(part, 'number', '')}]"

    return "".join(map(name, row.turns[-1].parts))


def read(folder, record, predicting=False, **source):
    return MatchReader(Source("rows", **source), folder, predicting=predicting)(record)


def sides(row):
    return [shown(row), *(("+" if item.values["positive"] else "-") + shown(item) for item in row.documents)]


def user(text):
    return [{"role": "user", "content": text}]


SWIFT = {
    "messages": user("<image>Q"),
    "images": ["a.png"],
    "positive_messages": [user("P<image>")],
    "positive_images": [["b.png"]],
    "negative_messages": [user("N"), user("<video>")],
    "negative_videos": [[], ["c.mp4"]],
}
READ = [
    ({"query": "Q", "positive": "P", "negatives": ["N", {"image": "a.png"}]}, "Q +P -N -[a.png]", ""),
    ({"Query": {"Text": "Q", "image": "a.png", "video": "c.mp4"}, "positive": "P"}, "[video c.mp4][a.png]Q +P", ""),
    ({"query": "Q", "positive": {"text": None, "image": {"bytes": PNG, "path": None}}}, "Q +[bytes]", ""),
    ({"query": "Q", "positive": {"video": ["a.png", "b.png"]}}, "Q +[video tuple]", ""),
    ({"query": "Q", "positives": ["P", "R"], "negatives": None, "topic": "T"}, "Q +P +R", "topic"),
    ({"query": '{"image": "a.png"}', "positive": "P", "negatives": '["N", "M"]'}, "[a.png] +P -N -M", ""),
    ({"query": "Q", "image": "a.png", "positive": "P", "score": 0.8}, "[a.png]Q +P", "score"),
    ({"query": "Q", "positive": "P", "positive_image": "a.png", "neg_image_path": "b.png"}, "Q +[a.png]P -[b.png]", ""),
    ({"query": "Q", "positive": "book.pdf", "pages": [2]}, "Q +[book.pdf2]", ""),
    ({"query": "Q", "positive": "P", "negatives": [{"image": "book.pdf", "pages": 3}]}, "Q +P -[book.pdf3]", ""),
    (SWIFT, "[a.png]Q +P[b.png] -N -[video c.mp4]", ""),
    ({"query": "Q", "response": "P", "rejected_response": ["N", "M"]}, "Q +P -N -M", ""),
    ({"anchor": "Q", "positive": "a.png", "negative_1": "b.png", "negative_2": None}, "Q +[a.png] -[b.png]", ""),
    ({"uid": "7", "s1": "Q", "s2": "P", "s3": "N", "label": 1, "year": "1999"}, "Q +P -N", "uid label year"),
    ({"image": PNG, "caption": "P"}, "[bytes] +P", ""),
    (
        {"image": {"bytes": PNG}, "image_filename": "x.png", "query": "Q", "page": 3},
        "Q +[bytes]",
        "image_filename page",
    ),
    ({"question": "Q", "file_name": "my scan.png"}, "Q +[my scan.png]", ""),
    ({"query": "Q", "pos": ["P"], "neg": ["N"], "neg_scores": [0.1]}, "Q +P -N", "neg_scores"),
    ({"query": "Q", "positive_passages": [{"docid": "1", "text": "P"}]}, "Q +P", "positive_passages.docid"),
    ({"query": "Q", "positive": "P", "negatives": {"text": ["N", "M"], "n": [1, 2]}}, "Q +P -N -M", "negatives.n"),
]


@pytest.mark.parametrize(("record", "expected", "unused"), READ)
def test_a_record_is_read(record, expected, unused, folder):
    row = read(folder, record)
    assert " ".join(sides(row)) == expected
    assert list(row.unused) == unused.split()


@pytest.mark.parametrize(
    ("record", "kind"),
    [
        ({"query": "Q"}, "no positive"),
        ({"query": "Q", "positive": None, "negatives": ["N"]}, "no positive"),
        ({"positive": "P"}, "no query"),
        ({"query": " ", "image": "a.png", "other": "b.png"}, "empty item"),
        ({"s1": "Q", "s2": None, "s3": "N"}, "empty item"),
        ({"query": "Q", "positive": {"caption": "P"}}, "empty item"),
        ({"query": "Q", "positive": {"text": "P", "photo": "a.png"}}, "unread media"),
        ({"query": "Q", "positive": "P", "thumbnail": "a.png"}, "unread media"),
        ({"query": "Q", "image": "a.png", "answer": "A"}, "unclear columns"),
        ({"s1": "Q", "s2": "P", "label": 0}, "pair marked as no match"),
        ({"s1": "Q", "s2": "P", "score": "0,4"}, "pair marked as no match"),
        (SWIFT | {"label": 0}, "pair marked as no match"),
        (SWIFT | {"negative_videos": [["c.mp4"]]}, "lists of different lengths"),
        (SWIFT | {"positive_images": [["a.png", "b.png"]]}, "tag count mismatch"),
        (SWIFT | {"messages": [*user("Q"), {"role": "assistant", "content": "A"}]}, "no user turn"),
        ({"query": "Q", "positive": "book.pdf", "page": 2}, "unread page"),
        ({"query": "Q", "positive": "c.mp4", "start": 2}, "unread clip"),
        ({"query": "Q", "positive": "song.mp3"}, "audio file"),
        ({"query": "Q", "positive": {"text": ["P", "R"]}}, "wrong value"),
        ({"query": "Q", "positive": "P", "negatives": ["N"] * 2000}, "too many documents"),
    ],
)
def test_what_could_mean_something_else_is_refused(record, kind, folder):
    with pytest.raises(RowError) as error:
        read(folder, record)
    assert error.value.kind == kind


def test_a_missing_file_keeps_its_place_and_a_sentence_stays_text(folder):
    assert sides(read(folder, {"query": "Q", "a_path": "gone.png", "b_path": "b.png"})) == [
        "Q",
        "+[gone.png]",
        "-[b.png]",
    ]
    row = read(folder, {"query": "What is in a.png", "positive": "P"})
    assert shown(row) == "What is in a.png" and NAME_AS_TEXT in row.notes


def test_a_sources_settings_name_the_columns_and_instruct_the_queries_alone(folder):
    record = {"answer": "A", "image": "a.png", "q": "Q", "wrong1": "b.png", "wrong2": "N", "shop": "S"}
    columns = {"positive": "image", "negatives": "wrong*"}
    row = read(folder, record, columns=columns, prompt="Is it {q}?", system="Find it", score_by="shop")
    assert sides(row) == ["Is it Q?", "+[a.png]", "-[b.png]", "-N"]
    assert [item.turns[0].parts[0] for item in (row, row.documents[0])] == ["Find it.", INSTRUCTION]
    assert (row.group, row.unused) == ("S", ("answer",))
    row = read(
        folder, {"query": "Q", "instruction": "Mine!", "positive": {"text": "P", "instruction": "Its"}}, system="x"
    )
    assert [item.turns[0].parts[0] for item in (row, *row.documents)] == ["Mine!", "Its."]
    with pytest.raises(RowError, match="prompt over a picture"):
        read(folder, {"query": {"image": "a.png"}, "positive": "P"}, prompt="Is it {query}?")


@pytest.mark.parametrize(
    ("record", "expected", "is_query"),
    [
        ({"text": "T", "title": "H", "image": "a.png"}, "[a.png]H T", False),
        ({"messages": user("T")}, "T", False),
        ({"passage": "T", "topic": "X"}, "T", False),
        ({"positive": "a.png", "negatives": ["b.png"]}, "[a.png]", False),
        ({"query": "Q", "positive": "a.png"}, "Q", True),
        ({"s1": "Q", "s2": "a.png"}, "Q", True),
        ({"query": "Q", "query_image": "a.png"}, "[a.png]Q", True),
        ({"query": "Q", "image": "a.png", "positive": "P"}, "[a.png]Q", True),
        ({"query": "Q", "text": "P"}, "Q", True),
        ({"text": "\nT\n", "image": "a.png"}, "[a.png]\nT\n", False),
        (SWIFT, "[a.png]Q", True),
    ],
)
def test_a_row_to_predict_is_one_query_or_document(record, expected, is_query, folder):
    row = read(folder, record, predicting=True, system="Find it.")
    assert (sides(row), row.is_query) == ([expected], is_query)
    assert row.turns[0].parts == ("Find it." if is_query else INSTRUCTION,)


@pytest.mark.parametrize(
    "record",
    [
        {"query": "Q", "image": "a.png"},
        {"query": {"text": "Q"}, "image": "a.png"},
        {"query_image": "a.png", "text": "P"},
    ],
)
def test_what_trains_as_the_positive_is_not_predicted_as_a_part_of_its_query(record, folder):
    assert len(read(folder, record).documents) == 1
    with pytest.raises(RowError, match="a part of the query, or the document"):
        read(folder, record, predicting=True)


def served(models, rows, **options):
    data = VLDataModule(rows, **options)
    data.serve(VLModule(models(), objective=Contrastive()).data_needs(is_fit=True))
    data.ready("fit")
    return data


@pytest.mark.slow
def test_held_out_rows_share_no_query_or_positive_though_negatives_link_them_all(models, tmp_path):
    for number in range(20):
        write_image(tmp_path / f"{number}.png", 32, 32, number)
    rows = [
        {
            "query": f"Q{n // 2}",
            "positive": str(tmp_path / f"{n}.png"),
            "negatives": [str(tmp_path / f"{(n + 3) % 20}.png")],
        }
        for n in range(20)
    ]
    data = served(models, rows, val_fraction=0.3)
    train, val = (set(data.dataset(split).input_rows // 2) for split in ("train", "val"))
    assert len(val) > 1 and len(train) > 1 and not train & val
    assert data.dataset("train").columns["media_key"].all()


@pytest.mark.slow
def test_a_long_document_shrinks_alone(models, tmp_path):
    write_image(tmp_path / "large.png", 640, 640)
    write_image(tmp_path / "small.png", 320, 320)
    small, large = str(tmp_path / "small.png"), str(tmp_path / "large.png")
    rows = [{"query": "Q", "positive": small, "negatives": [large, small]}, {"query": "R", "positive": small}]
    first, second = map(served(models, rows, max_length=170).dataset("train").sample, (0, 1))
    assert first.item.positives == second.item.positives and len(first.others) == 2
    assert max(len(other.input_ids) for other in first.others) <= 170
