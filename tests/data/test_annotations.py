"""Each tool's files give the boxes that were drawn. All images are 200 x 100, and the kite is at 50, 20, 100, 80."""

import base64
import json

import datasets
import numpy as np
import pytest
from folders import write
from media_files import image_bytes, noise
from PIL import Image

from vl_lightning import UserError
from vl_lightning.cli.sheet import write_sheet
from vl_lightning.data.layouts.reader import DETECT

KITE = '[{"bbox_2d": [250, 200, 500, 800], "label": "kite"}]'
DIAMOND = [[50, 50], [80, 20], [100, 50], [80, 80]]
YOLO = "1 0.375 0.5 0.25 0.6\n"


def voc(*objects, filename="a.png", size=(200, 100)):
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n<filename>{filename}</filename>{sides}{''.join(objects)}</annotation>"


def voc_object(corners=(51, 21, 100, 80), more=""):
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*corners)
    return f"<object>{more}<name>kite</name><bndbox>{box}</bndbox></object>"


def cvat(*shapes, subset=""):
    images = (
        f'<image name="{n}.png" {subset} width="200" height="100">{text}</image>' for n, text in enumerate(shapes)
    )
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations><version>1.1</version>{"".join(images)}</annotations>'


def labelme(*shapes, **more):
    listed = [{"label": "kite", "shape_type": kind, "points": points} for kind, points in shapes]
    return {"flags": {}, "shapes": listed, "imagePath": "a.png", "imageWidth": 200, "imageHeight": 100} | more


def region(kind="rectanglelabels", region_id="r", **value):
    value = ({} if "points" in value else {"x": 25, "y": 20, "width": 25, "height": 60}) | value
    labels = {kind: ["kite"]} if kind.endswith("labels") else {}
    sizes = {"original_width": 200, "original_height": 100}
    return {"id": region_id, "type": kind, "from_name": "tag", "to_name": "img", **sizes, "value": labels | value}


def field(name, kind, *values):
    return {"type": kind, "from_name": name, "value": {"text" if kind == "textarea" else kind: list(values)}}


def task(*results, image="/data/upload/3/0a1b2c3d-a.png", **more):
    return {"data": {"photo": image}, "annotations": [{"result": list(results)}]} | more


def coco(*annotations, categories=({"id": 1, "name": "kite"},), **image):
    images = [{"id": 1, "file_name": "a.png", "width": 200, "height": 100} | image]
    listed = [{"image_id": 1, "category_id": 1, "bbox": [50, 20, 50, 60]} | entry for entry in annotations]
    return {"images": images, "categories": list(categories), "annotations": listed}


SETS = {
    "voc": {"JPEGImages/a.png": None, "SegmentationClass/a.png": None, "Annotations/a.xml": voc(voc_object())},
    "cvat": {"images/0.png": None, "annotations.xml": cvat('<box label="kite" xtl="50" ytl="20" xbr="100" ybr="80"/>')},
    "labelme": {"a.png": None, "a.json": json.dumps(labelme(("rectangle", [[100, 80], [50, 20]])), indent=2)},
    "label_studio": {"images/0a1b2c3d-a.png": None, "export.json": json.dumps([task(region())], indent=2)},
    "coco": {"a.png": None, "coco.json": json.dumps(coco({}), indent=2)},
    "yolo": {"images/a.png": None, "labels/a.txt": YOLO, "classes.txt": "bird\nkite\n", "notes.json": "{}"},
    "darknet": {"obj/a.png": None, "obj/a.txt": YOLO, "obj.names": "bird\nkite", "train.txt": "data/obj/a.png\n"},
    "objects": {
        "a.png": None,
        "metadata.jsonl": '{"file_name": "a.png", "objects": {"bbox": [[50, 20, 50, 60]], "category": ["kite"]}}\n',
    },
}


@pytest.mark.parametrize("tool", SETS)
def test_each_tool_gives_boxes_also_as_windows_saves_it(tool, rows, tmp_path):
    write(tmp_path / "set", SETS[tool])
    assert rows("set") == [(1, DETECT, KITE)]
    assert rows("set", use="predict")[0][:2] == (1, DETECT)
    windows = {name: text and text.replace("\n", "\r\n").encode("utf-8-sig") for name, text in SETS[tool].items()}
    write(tmp_path / "my set", windows)
    assert rows("set/../my set", prompt="Find.") == [(1, "Find.", KITE)]


def test_the_sheet_draws_the_boxes(rows, tmp_path):
    write(tmp_path / "set", SETS["voc"])
    rows("set")
    write_sheet(rows.data, "train", tmp_path / "sheet.png")
    pixels = np.asarray(Image.open(tmp_path / "sheet.png"))[18:]
    height = (pixels[:, :380] != 255).any(axis=(1, 2)).sum()
    ys, xs = (pixels == (255, 0, 255)).all(axis=2).nonzero()
    drawn = [xs.min() / 380, ys.min() / height, xs.max() / 380, ys.max() / height]
    assert drawn == pytest.approx([0.25, 0.2, 0.5, 0.8], abs=0.012)


def test_voc(rows, tmp_path):
    part = voc_object((1, 1, 9, 9)).replace("object", "part")
    files = {
        "a": voc(voc_object(more=f"<difficult>1</difficult><truncated/>{part}"), filename="b.png"),
        "b": voc(),
        "c": voc(voc_object((25.01, 10.01, 50.0, 40.0)), filename="C:\\old\\c.jpg", size=(100, 50)).encode("utf-16"),
        "d": voc(voc_object(), size=(0, 0)),
        "e": voc(voc_object(("x", 1, 2, 3))),
        "f": '<!DOCTYPE a [<!ENTITY k "kite">]>' + voc(voc_object()).replace("kite", "&k;"),
        "g": voc(voc_object())[:-5],
    }
    write(tmp_path / "set", {f"Annotations/{stem}.xml": text for stem, text in files.items()})
    write(tmp_path / "set", dict.fromkeys(f"JPEGImages/{stem}.png" for stem in "abcdefgh"))
    faults = ["bad annotation", "XML entity", "invalid XML"]
    assert rows.answers("set/Annotations") == rows.answers("set/*/*.xml") == [KITE, "[]", KITE, KITE, *faults]
    assert rows.answers("set") == [KITE, "[]", KITE, KITE, *faults, "not labelled"]
    assert rows.images == [f"set/JPEGImages/{stem}.png" for stem in "abcd"]
    assert [row[1] for row in rows("set", use="predict")] == [DETECT] * 8
    write(tmp_path / "set/ImageSets/Main", {"train.txt": "a\nz\n", "val.txt": "b\n", "kite_train.txt": "a  1\n"})
    assert (rows.answers("set"), rows.answers("set", use="val")) == ([KITE, "missing file"], ["[]"])
    with pytest.raises(UserError, match="no split 'test'"):
        rows("set", use="test")


def test_boxes_lie_on_the_upright_image(rows, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for stem in "ab":
        Image.fromarray(noise(100, 200)).save(tmp_path / f"{stem}.jpg", exif=exif)
    write(tmp_path, {"a.xml": voc(voc_object()), "b.xml": voc(voc_object(), size=(100, 200))})
    assert rows.answers(".") == [KITE, "turned image"]


def test_cvat(rows, tmp_path):
    turned = '<box label="kite" xtl="45" ytl="25" xbr="105" ybr="75" rotation="90"/>'
    polygon = '<polygon label="kite" points="50,50;80,20;100,50;80,80"/>'
    ellipse = '<ellipse label="kite" cx="75" cy="50" rx="30" ry="25" rotation="270"/>'
    line = '<polyline label="string" points="1,1;9,9"/>'
    write(tmp_path, dict.fromkeys(f"set/images/{number}.png" for number in range(5)))
    write(tmp_path, {"set/annotations.xml": cvat(turned, polygon + line, ellipse, "", line)})
    assert rows.answers("set") == [KITE, KITE, KITE, "[]", "no boxes"]
    assert "line annotations are left out" in rows.notes
    write(tmp_path / "set", {"new.xml": cvat("", ""), "tags.xml": cvat('<tag label="day"/>', "")})
    assert rows.answers("set/new.xml") == ["not labelled"] * 2
    assert rows.answers("set/tags.xml", prompt="When?") == ["day", "not labelled"]
    write(tmp_path, {"video.xml": '<annotations><track id="0" label="kite"><box frame="0"/></track></annotations>'})
    with pytest.raises(UserError, match="<track>"):
        rows("video.xml")


def test_a_cvat_project_has_splits(rows, tmp_path):
    both = cvat('<polygon label="kite" points="50,20;100,80;60,30"/>', subset='subset="Train"').replace(
        "</annotations>", '<image name="0.png" subset="Test" width="200" height="100"/></annotations>'
    )
    write(tmp_path / "set", {"annotations.xml": both, "images/Train/0.png": None, "images/Test/0.png": None})
    assert (rows.answers("set"), rows.images) == ([KITE], ["set/images/Train/0.png"])
    assert (rows.answers("set", use="test"), rows.images) == (["[]"], ["set/images/Test/0.png"])


def test_labelme(rows, tmp_path):
    embedded = base64.b64encode(image_bytes(noise(200, 100))).decode()
    files = {
        "a.json": labelme(("polygon", DIAMOND), ("point", [[3, 3]]), imagePath="..\\old\\b.png"),
        "b.json": labelme(("circle", [[100, 50], [112, 66]])),
        "c.json": labelme(("polygon", DIAMOND), imageData=embedded),
        "d.json": labelme(("polygon", DIAMOND), imagePath="photos\\my photo.png"),
        "e.json": labelme(),
    }
    write(tmp_path / "set", files | dict.fromkeys(["a.png", "b.png", "photos/my photo.png", "e.png", "f.png"]))
    circle = '[{"bbox_2d": [400, 300, 600, 700], "label": "kite"}]'
    assert rows.answers("set") == [KITE, circle, KITE, KITE, "[]", "not labelled"]
    assert (rows.images[0], rows.images[3]) == ("set/a.png", "set/photos/my photo.png")
    assert "point annotations are left out" in rows.notes


def test_label_studio_boxes(rows, tmp_path):
    points = [[x / 2, y] for x, y in DIAMOND]
    cancelled = {"was_cancelled": True, "result": []}
    older = {"updated_at": "2024-01-01", "result": [region(x=1)]}
    tasks = [
        task(region(x=50, width=30, height=50, rotation=90)),
        task(region("polygonlabels", points=points), image="/data/local-files/?d=home/me/my%20b.png"),
        task(region("rectangle"), region("labels"), region("keypointlabels", "k"), image="s3://bucket/my%20c.png?v=1"),
        task(region("ellipselabels", x=37.5, y=50, radiusX=12.5, radiusY=30)),
        task(annotations=[{"updated_at": "2024-02-01", "result": [region()]}, older, cancelled]),
        task(),
        task(annotations=[cancelled], predictions=[{"result": [region()]}]),
    ]
    write(tmp_path, {"export.json": tasks} | dict.fromkeys(["photos/a.png", "photos/my b.png", "photos/my c.png"]))
    assert rows.answers("export.json", media_root="photos") == [*[KITE] * 5, "[]", "not labelled"]
    assert "several annotations" in rows.notes and "point annotations" in rows.notes
    assert len(rows("export.json", use="predict", media_root="photos")) == len(rows.samples) == 7


def test_two_images_are_not_taken_for_one_of_their_name(rows, tmp_path):
    tasks = [task(region(), image=f"/data/upload/1/{prefix * 8}-a.png") for prefix in "12"]
    write(tmp_path, {"export.json": tasks, "a.png": None})
    assert rows.answers("export.json") == ["missing file"] * 2
    write(tmp_path, {"images/11111111-a.png": None})
    assert rows.answers("export.json") == [KITE, "missing file"]


def test_label_studio_answers(rows, tmp_path):
    choice, typed = field("choices", "choices", "red", "blue"), field("said", "textarea", 'It "flies"')
    words = [region("rectangle"), region("labels"), region("textarea", text=["OPEN"])]
    exports = {"choice": [choice], "typed": [typed], "both": [choice, typed], "mixed": [region(), typed], "ocr": words}
    write(tmp_path, {"a.png": None} | {f"{name}.json": [task(*results)] for name, results in exports.items()})
    assert rows("choice.json", prompt="Colours?") == [(1, "Colours?", "red, blue")]
    assert rows("typed.json") == [(1, "Describe this image.", 'It "flies"')]
    assert rows.answers("both.json") == rows.answers("mixed.json") == ["several kinds of answer"]
    assert "`columns: {answer: said}`" in rows.problems[0].remedy and "`ignore: [said]`" in rows.problems[0].remedy
    assert rows.answers("mixed.json", ignore=["said"]) == [KITE]
    for name in ("mixed.json", "both.json"):
        assert rows(name, prompt="Say.", columns={"answer": "said"}) == [(1, "Say.", 'It "flies"')]
    assert rows("both.json", columns={"question": "said"}) == [(1, 'It "flies"', "red, blue")]
    assert rows.answers("ocr.json") == [KITE.replace("}", ', "text": "OPEN"}')]


@pytest.mark.parametrize(
    ("content", "result"),
    [
        (coco({"image_id": 1.0, "category_id": "1.0"}, id="1", width="200"), KITE),
        (coco({"iscrowd": "0"}, {"iscrowd": "True"}), KITE),
        (coco({"iscrowd": "false", "bbox": ["50", 20, 50, 60]}, file_name="D:\\photos\\a.png"), KITE),
        (coco({"bbox": [], "segmentation": [[50, 50, 80, 20, 100, 50, 80, 80]]}), KITE),
        (coco({"bbox": [45, 25, 60, 50], "attributes": {"rotation": 90}}), KITE),
        (coco(), "not labelled"),
        (coco({}, categories=[{"id": 1}]), "class without a name"),
        (coco({"iscrowd": "some"}), "bad annotation"),
        (coco({"bbox": [50, 20, 50, 60, 0.3]}), "bad annotation"),
        (coco({"bbox": [0.25, 0.2, 0.25, 0.6]}), "bad box"),
        (coco({"bbox": [250, 200, 250, 600]}), "bad box"),
        (coco({"bbox": [100, 20, 130, 80]}), "bad box"),
        (coco({"bbox": [], "segmentation": [[50, 50, 80, -20, 100, 50, 80, 80]]}), KITE.replace("200", "0")),
    ],
)
def test_coco(content, result, rows, tmp_path):
    write(tmp_path, {"a.png": None, "coco.json": content})
    assert rows.answers("coco.json") == [result]
    assert rows("coco.json", use="predict")[0][:2] == (1, DETECT)


def test_yolo_without_its_settings(rows, tmp_path):
    labels = {"train/a": YOLO, "train/b": "", "train/c": YOLO.encode("utf-16"), "train/d": "2" + YOLO[1:], "val/a": ""}
    write(tmp_path / "set", {f"labels/{name}.txt": text for name, text in labels.items()})
    write(tmp_path / "set", dict.fromkeys(f"images/{name}.png" for name in [*labels, "train/e"]))
    assert "labels as a caption" in rows.answers("set") and not rows.samples
    write(tmp_path / "set", {"labels/classes.txt": "bird\nkite\n\n"})
    assert rows.answers("set") == [KITE, "[]", "wrong encoding", "bad label", "not labelled"]
    assert (rows.answers("set", use="val"), rows.images) == (["[]"], ["set/images/val/a.png"])
    write(tmp_path, {"set/data.yaml": "train: images/train\nnames: [bird, kite\nval: images/val"})
    with pytest.raises(UserError, match="set/data.yaml:3: invalid YAML"):
        rows("set")


@pytest.mark.parametrize(
    ("objects", "reading"),
    [
        ({"bbox": [[50, 20, 100, 80]], "area": [3000], "category": ["kite"]}, "two corners"),
        ([{"bbox": [50, 20, 50, 60], "label": "kite", "id": 7}], "x, y, width, height"),
        ([{"bbox": [0.375, 0.5, 0.25, 0.6], "category": "kite"}], "the centre"),
        ([{"box": {"xmin": 50, "ymin": 20, "xmax": 100, "ymax": 80}, "label": "kite"}], ""),
    ],
)
def test_the_form_of_objects_is_tested_and_told(objects, reading, rows, tmp_path):
    write(tmp_path, {"a.png": None})
    records = [{"image": "a.png", "objects": value} for value in (objects, [], None)]
    assert rows.answers(records) == [KITE, "[]", "not labelled"]
    assert reading in rows.notes


def test_objects_that_fit_two_forms_are_refused(rows, tmp_path):
    write(tmp_path, {"a.png": None})
    records = [{"image": "a.png", "objects": {"bbox": [box], "category": ["kite"]}} for box in ([50, 20, 100, 80],)]
    with pytest.raises(UserError, match="`box_format: xywh` or `box_format: xyxy`"):
        rows(records)
    assert rows.answers(records, box_format="xyxy") == [KITE]
    assert rows.answers(records, box_format="xywh") == [KITE.replace("500, 800", "750, 1000")]
    near_the_edge = {"image": "a.png", "objects": {"bbox": [[150, 50, 190, 90]], "category": ["kite"]}}
    assert rows.answers([*records, near_the_edge])[0] == KITE


def test_objects_take_their_classes_names(rows, tmp_path):
    category = datasets.ClassLabel(names=["bird", "kite"])
    objects = {"bbox": datasets.List(datasets.List(datasets.Value("float32"))), "category": datasets.List(category)}
    features = datasets.Features({"image": datasets.Image(), "objects": objects})
    image = {"bytes": image_bytes(noise(200, 100)), "path": None}
    records = [{"image": image, "objects": {"bbox": [[50, 20, 50, 60]], "category": [1]}}]
    datasets.Dataset.from_list(records, features).to_parquet(tmp_path / "a.parquet")
    assert rows.answers("a.parquet") == [KITE]


@pytest.mark.parametrize(
    "files",
    [
        {"cat/a.png": None, "cat/a.xml": "<page><region/></page>", "dog/b.png": None},
        {"cat/a.png": None, "dog/b.png": None, "boxes.mat": "?"},
        {"cat/a.png": None, "dog/b.png": None, "boxes.txt": "a\n1\n50 20 50 60\n"},
        {"train/cat/a.png": None, "val/cat/b.png": None, "boxes/a.xml": "<page/>"},
        {"images/a.png": None, "masks/a.png": None},
        {"a.png": None, "a.txt": "A kite", "a.roi": "?"},
        {"cat/indoor/a.png": None, "dog/indoor/a.png": None},
    ],
)
def test_unknown_annotations_do_not_pass_as_classes(files, rows, tmp_path):
    write(tmp_path / "set", files)
    with pytest.raises(UserError, match="annotations|Cannot tell whether"):
        rows("set", prompt="What?")


@pytest.mark.parametrize(
    "text",
    [
        "0\t0.5\t0.5\t1\t1",
        "Car 0.00 0 -1.58 587.01 173.33 614.12 200.12 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59",
        "377,117,463,117,465,130,378,130,Genaxis Theatre",
        "imagesource:GoogleEarth\ngsd:0.146\n2753 2408 2861 2385 2888 2468 2805 2502 plane 0",
        '[{"transcription": "MASA", "points": [[310, 104], [416, 141]]}]',
    ],
)
def test_unknown_annotations_do_not_pass_as_captions(text, rows, tmp_path):
    write(tmp_path, {"set/images/a.png": None, "set/gt/a.txt": text})
    assert rows.answers("set") == ["labels as a caption"]
    assert rows.answers("set", prompt="Read.", columns={"answer": "caption"}) == [text]
