"""Datasets as they are published give the rows that they mean."""

import gzip
import io
import json
import tarfile
import zipfile

import pytest
from folders import write
from media_files import image_bytes, noise, numbered_frames, write_video
from runs import trainer

from vl_lightning import UserError, VLDataModule, VLModule
from vl_lightning.data import limits

QA = {"question": "Q", "answer": "A"}


def test_gzip(rows, tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(f"{json.dumps(QA)}\n[1]\n".encode()))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"question;answer\nQ;A\n"))
    assert rows("a.jsonl.gz") == [(0, "Q", "A"), ("a.jsonl.gz:2", "not an object")]
    assert rows("a.csv.gz") == [(0, "Q", "A")]


def test_what_unpacks_past_the_limit_is_refused(rows, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ALWAYS_UNPACKED_BYTES", 1 << 20)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(bytes(40 << 20)))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(40 << 20))
    for name in ("a.jsonl.gz", "a.xlsx"):
        with pytest.raises(UserError, match="unpacks to more than the limit"):
            rows(name)


@pytest.mark.parametrize("indent", [None, 1])
def test_an_object_around_the_rows(indent, rows, tmp_path):
    write(tmp_path, {"one.json": json.dumps({"version": 1, "data": {"rows": [QA, 3]}}, indent=indent)})
    write(tmp_path, {"two.json": {"old": [QA], "new": [QA, QA]}, "row.json": QA | {"tags": [{"a": 1}]}})
    assert rows("one.json") == [(0, "Q", "A"), ("one.json:data.rows[1]", "not an object")]
    assert rows("two.json", records="old") == rows("row.json") == [(0, "Q", "A")]
    with pytest.raises(UserError, match="lists of objects: old, new.*`records: new`"):
        rows("two.json")
    write(tmp_path, {"splits.json": {"test": [QA, QA], "train": [QA]}, "told.json": {"system": "S", "rows": [QA]}})
    assert (len(rows("splits.json")), len(rows("splits.json", use="test"))) == (1, 2)
    with pytest.raises(UserError, match="`system` beside its rows"):
        rows("told.json")


def test_an_object_with_a_row_under_each_key(rows, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}
    write(tmp_path, {"a.json": {"q1": QA, "q2": chat, "q3": 7}, "b.json": {"version": 2, "data": {"q1": QA}}})
    assert rows("a.json") == [(0, "Q", "A"), (0, "Q", "A"), ("a.json:[q3]", "not an object")]
    assert [sample.row.id for sample in rows.samples] == ["q1", "q2"]
    assert rows("b.json") == [(0, "Q", "A")] and "unused: version" in rows.notes
    write(
        tmp_path, {"a.png": None, "c.json": {"a.png": "A kite"}, "d.json": {"question": ["Q", "R"], "answer": [1, 2]}}
    )
    assert rows("c.json") + rows("d.json") == [(1, "Describe this image.", "A kite"), (0, "Q", "1"), (0, "R", "2")]
    write(tmp_path, {"e.json": f'{{"q": {json.dumps(QA)}, "q": {json.dumps(QA)}}}'})
    with pytest.raises(UserError, match="the key 'q' 2 times"):
        rows("e.json")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("gt.txt", 'words/a.png\t007\r\n\r\nwords/b.png\t"Open, 9 to 5\r\n'),
        ("gt.tsv", 'words/a.png\t007\nwords/b.png\t"Open, 9 to 5'),
        ("labels.txt", 'words\\a.png 007\nwords\\b.png "Open, 9 to 5'),
        ("gt.csv", 'words/a.png,007\nwords/b.png,"""Open, 9 to 5"'),
        ("captions.txt", 'image,caption\nwords/a.png,007\nwords/b.png,"""Open, 9 to 5"'),
    ],
)
def test_lines_of_an_image_and_its_text(name, text, rows, tmp_path):
    write(tmp_path / "set", {"words/a.png": None, "words/b.png": None, name: text, "README.txt": "a.png is one"})
    assert rows("set", prompt="Read.") == [(1, "Read.", "007"), (1, "Read.", '"Open, 9 to 5')]


def test_quotes_that_a_spreadsheet_may_have_added_are_not_guessed_at(rows, tmp_path):
    line = 'a.png\t"A ""big"" kite"'
    write(tmp_path, {"a.png": None, "bare.txt": line, "headed.txt": f"image\tcaption\n{line}"})
    assert rows.answers("bare.txt") + rows.answers("headed.txt") == ["doubled quotes", 'A "big" kite']


def test_captions_in_a_folder_of_their_own(rows, tmp_path):
    write(tmp_path / "set", dict.fromkeys(["images/Train/a.png", "images/Test/a.png", "images/Train/b.png"]))
    write(tmp_path / "set/captions", {"Train/a.txt": "A kite", "Test/a.txt": "A bird", "Train/b.txt": b"caf\xe9"})
    assert (rows.answers("set"), rows.answers("set", use="test")) == (["A kite", "wrong encoding"], ["A bird"])
    write(tmp_path, {"set/words/Train/a.txt": "OPEN"})
    assert rows.answers("set")[0] == "two captions"


def test_classes_and_splits_are_told_apart(rows, tmp_path):
    write(tmp_path, dict.fromkeys(["a/bus/1.png", "a/train/1.png", "b/test_tube/1.png", "b/bullet_train/1.png"]))
    write(tmp_path, dict.fromkeys(["b/cat/1.png", "c/seg_train/cat/1.png", "c/seg_test/dog/1.png", "d/images/1.png"]))
    (tmp_path / "a/cat").symlink_to(tmp_path / "b/cat")
    (tmp_path / "a/bus/all").symlink_to(tmp_path / "a")
    assert [rows.answers(name, prompt="Which?") for name in "abcd"] == [
        ["bus", "cat", "train"],
        ["bullet_train", "cat", "test_tube"],
        ["cat"],
        ["nothing to learn"],
    ]


def test_folders_of_images(rows, tmp_path):
    write(tmp_path, {"meta/train/a.png": None, "meta/train/metadata.jsonl": {"file_name": "a.png", "text": "A cat"}})
    write(tmp_path, {"meta/test/b.png": None, "meta/test/metadata.csv": "file_name,text\nb.png,A dog"})
    assert rows("meta") == [(1, "Describe this image.", "A cat")]
    assert rows("meta", use="test") == [(1, "Describe this image.", "A dog")]
    write(tmp_path, dict.fromkeys(["pets/train/cat/1.jpg", "pets/train/dog/1.JPG", "pets/val/dog/2.png"]))
    assert rows("pets", prompt="Which?") == [(1, "Which?", "cat"), (1, "Which?", "dog")]
    assert rows("pets", use="val", prompt="Which?") == [(1, "Which?", "dog")]
    assert rows("pets/val") == [("pets/val/dog/2.png", "no question")]
    write(tmp_path, {"pairs/1.jpg": None, "pairs/1.txt": "A cat\n", "pairs/2.jpg": None, "pairs/3.txt": "Lost"})
    write(tmp_path, {"pairs/README.txt": "About"})
    bad = [("pairs/2.jpg", "nothing to learn"), ("pairs/3.txt", "no media")]
    assert rows("pairs") == [(1, "Describe this image.", "A cat"), *bad]
    write(tmp_path, {"pairs/1.txt": "A changed cat"})
    assert rows("pairs", prompt="Say.")[0] == (1, "Say.", "A changed cat")


def test_tar_shards_are_read_in_place(rows, tmp_path, monkeypatch):
    monkeypatch.setenv("VL_LIGHTNING_CACHE", str(tmp_path / "cache"))
    picture = image_bytes(noise(300, 300))
    members = {"s/1.png": picture, "s/1.txt": b"A cat", "s/1.json": b'{"width": 3}', "s/2.png": b"cut", "s/2.txt": b"x"}
    with tarfile.open(tmp_path / "shard-0.tar", "w") as shard:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            shard.addfile(member, io.BytesIO(content))
    assert rows("shard-*.tar") == [(1, "Describe this image.", "A cat"), ("shard-0.tar:s/2", "unreadable image")]
    assert sum(path.stat().st_size for path in tmp_path.glob("cache/**/*.*")) < len(picture) / 10
    (tmp_path / "cut.tar").write_bytes((tmp_path / "shard-0.tar").read_bytes()[:50_000])
    with pytest.raises(UserError, match="cut short"):
        rows("cut.tar")


KITE = '[{"bbox_2d": [250, 250, 500, 750], "label": "kite"}]'


def test_coco(rows, tmp_path):
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 400, "height": 200} for n in (1, 2)]
    box = {"image_id": 1, "category_id": 7, "bbox": [100, 50, 100, 100], "segmentation": [[1, 2]]}
    instances = {"images": images, "annotations": [box, box | {"iscrowd": 1}, box | {"image_id": 9}]}
    captions = {"images": images, "annotations": [{"id": n, "image_id": 2, "caption": f"C{n}"} for n in (1, 2)]}
    write(tmp_path, {"train2017/1.jpg": None, "train2017/2.jpg": None, "annotations/captions_train2017.json": captions})
    name = "annotations/instances_train2017.json"
    write(tmp_path, {name: instances | {"categories": [{"id": 7, "name": "kite"}]}})
    expected = [(1, "Find.", KITE), (1, "Find.", "[]"), (f"{name}:annotations[2]", "unknown image")]
    assert rows(name, prompt="Find.") == rows(name, "qwen2_vl", prompt="Find.") == expected
    assert rows(name, "qwen2_5_vl")[0][2] == '[{"bbox_2d": [49, 28, 98, 84], "label": "kite"}]'  # of 196 x 112
    assert rows("annotations/captions_train2017.json") == [(1, "Describe this image.", f"C{n}") for n in (1, 2)]


def test_yolo(rows, tmp_path):
    write(tmp_path, dict.fromkeys([*(f"set/train/images/{n}.jpg" for n in range(4)), "set/valid/images/0.jpg"]))
    labels = {0: "1 0.375 0.5 0.25 0.5\n", 1: "1 0.25 0.25 0.5 0.3 0.4 0.75", 3: "\n5 0.5 0.5 0.1 0.1"}
    write(tmp_path, {f"set/train/labels/{n}.txt": text for n, text in labels.items()})
    write(tmp_path, {"set/data.yaml": "train: ../train/images\nval: valid/images\nnames: [no, kite]"})
    expected = [(1, "F", KITE), (1, "F", KITE), (1, "F", "[]"), ("set/train/labels/3.txt:2", "bad label")]
    assert rows("set/data.yaml", prompt="F") == rows("set", prompt="F") == expected
    with pytest.raises(UserError, match="No image of set/data.yaml has a label file"):
        rows("set", use="val")


def test_predict_takes_a_folder_or_glob_with_a_prompt(models, tmp_path):
    write(tmp_path, {"media/a.png": None, "media/b.jpg": None})
    write_video(tmp_path / "media/c.mp4", numbered_frames(8), 4)
    module = VLModule(models(), generation={"max_new_tokens": 2})
    for source, names in [("media", ["a.png", "b.jpg", "c.mp4"]), ("media/*.png", [f"{tmp_path}/media/a.png"])]:
        data = VLDataModule(predict=tmp_path / source, prompt="Read it.", system="Be brief.", num_workers=0)
        trainer(tmp_path).predict(module, data)
        assert [turn.parts[-1] for turn in data.dataset("predict").sample(0).row.turns] == ["Be brief.", "Read it."]
        assert [json.loads(line)["id"] for line in (tmp_path / "predictions.jsonl").read_text().splitlines()] == names
