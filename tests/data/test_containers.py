import csv
import gc
import gzip
import io
import json
import multiprocessing
import os
import pickle
import subprocess
import sys
import time

import psutil
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from media_files import image_bytes, noise

from vl_lightning.data import limits
from vl_lightning.data.containers import open_tables, stored
from vl_lightning.data.layouts import RowReader
from vl_lightning.errors import RowError, UserError
from vl_lightning.options import Source

RECORDS = [
    {"images": ["a.png"], "question": 'Où, "quoi"; et\ncomment?', "answer": '{"total":  1.50}'},
    {"images": ["b.png", "c.png"], "question": "猫", "answer": "007"},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def as_csv(separator=",", header=("images", "question", "answer"), show=json.dumps):
    out = io.StringIO()
    rows = [[show(record["images"]), record["question"], record["answer"]] for record in RECORDS]
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return out.getvalue()


def records(tables):
    return [table.record(index) for table in tables for index in range(len(table))]


def places(table):
    return [table.where(index) for index in range(len(table))]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(name, content=None, use="train", **options):
        if content is not None:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_tables(Source(name, **options), use, tmp_path / ".cache")

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_containers_give_the_records_and_their_true_lines(load, encoding, newline):
    for name, content, lines in [
        ("a.jsonl", f"\n{LINES[0]}\n \n{LINES[1]}", [2, 4]),
        ("b.json", json.dumps(RECORDS, indent=1), [2, 9]),
        ("c.json", "\n".join(LINES) + "\n", [1, 2]),
        ("d.jsonl", json.dumps(RECORDS), [1, 1]),
        ("e.jsonl", "\n".join(json.dumps(record, indent=1) for record in RECORDS), [1, 8]),
        ("f.csv", as_csv(), [2, 4]),
        ("g.csv", "sep=;\nMy export;;\n\n" + as_csv(";", (" Images", "QUESTION ", "Answer")) + ";;\n\n", [5, 7]),
        ("h.tsv", as_csv("\t", show=repr), [2, 4]),
        ("i.txt", as_csv("\t"), [2, 4]),
    ]:
        (table,) = load(name, content.replace("\n", newline).encode(encoding))
        assert records([table]) == RECORDS
        assert places(table) == [f"{name}:{line}" for line in lines]


@pytest.mark.parametrize("size", [1, 2, 7, 64])
def test_records_across_block_bounds(load, monkeypatch, size):
    monkeypatch.setattr(stored, "_BLOCK_BYTES", size)
    rows = [*RECORDS, {"n": -1.5e-30, "long": "\U0001f600" * 9, "flags": [True, False, None]}]
    (lines,) = load("a.jsonl", "".join(f"{json.dumps(row)} \r\n\r\n" for row in rows))
    (array,) = load("a.json", "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]")
    assert records([lines]) == records([array]) == rows
    assert places(lines) + places(array) == ["a.jsonl:1", "a.jsonl:3", "a.jsonl:5", "a.json:2", "a.json:3", "a.json:4"]


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "write", "copies"),
    [
        ("a.parquet", lambda table, path: pyarrow.parquet.write_table(table, path, row_group_size=1), 1),
        ("a.arrow", write_stream, 0),
        ("b.arrow", lambda table, path: pyarrow.feather.write_feather(table, path, "uncompressed"), 1),
        ("a.feather", lambda table, path: pyarrow.feather.write_feather(table, path, "lz4"), 1),
    ],
)
def test_arrow_and_parquet_stay_mapped(load, tmp_path, name, write, copies):
    write(pa.Table.from_pylist(RECORDS), name)
    before = pa.total_allocated_bytes()
    (table,) = load(name)
    assert records([table]) == RECORDS
    assert (table.where(1), table.folder) == (f"{name} row 2", tmp_path)
    deadline = time.monotonic() + 10
    while pa.total_allocated_bytes() > before:  # Arrow's own threads may still be letting go of the conversion
        assert time.monotonic() < deadline
        gc.collect()
    assert len(list(tmp_path.glob(".cache/tables/*"))) == copies
    with pytest.raises(UserError, match="damaged or cut short"):
        load(f"cut-{name}", (tmp_path / name).read_bytes()[:-20])


def test_parquets_null_padding_changes_nothing(load):
    parts = [{"type": "image", "image": "a.png"}, {"type": "text", "text": "Q"}]
    rows = [{"messages": [{"role": "user", "content": content}]} for content in (parts, parts[1:])]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), "a.parquet")
    reader, padded = RowReader(Source("a"), None), records(load("a.parquet"))
    assert padded != rows
    assert [reader(record).turns for record in padded] == [reader(record).turns for record in rows]


def test_charades_lines(load):
    (table,) = load("sta.txt", "AB12 0.0 6.9##a person sits ## down.\r\n\r\nbroken\r\nC3 24 30.4##it ends\r\n")
    assert table.record(0) == {"vid": "AB12", "query": "a person sits ## down.", "spans": [[0, 6.9]]}
    assert (table.where(2), table.record(2)["spans"]) == ("sta.txt:4", [[24, 30.4]])
    with pytest.raises(RowError, match="VID START END"):
        table.record(1)


@pytest.mark.parametrize(
    ("name", "bad", "kind"),
    [
        ("a.jsonl", b'{"question": "cut', "invalid JSON"),
        ("a.jsonl", b'{"n": ' + b"1" * 5000 + b"}", "invalid JSON"),
        ("a.jsonl", b"[1]", "not an object"),
        ("a.jsonl", b'{"question": "caf\xe9"}', "wrong encoding"),
        ("a.jsonl", b'{"question": "\\ud83d"}', "broken character"),
        ("a.jsonl", b'{"a":' + b"[" * 64 + b"]" * 64 + b"}", "row too deep"),
        ("a.jsonl", b"[" * 9000, "row too deep"),
        ("a.jsonl", b'{"a": "' + b"x" * 10_000 + b'"}', "row too large"),
        ("a.csv", b"well, what,A", "wrong cell count"),
        ("a.csv", b'"Hi" he said,A', "invalid CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_bad_record_does_not_lose_the_others(load, monkeypatch, name, bad, kind):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 10_000)
    good = {"question": "Q", "answer": "A"}
    row = json.dumps(good).encode()
    forms = {"a.jsonl": b"\n%b\n%b\n%b" % (row, bad, row), "a.json": b"[\n%b,\n%b,\n%b]" % (row, bad, row)}
    (table,) = load(name, forms.get(name, b"question,answer\nQ,A\n%b\nQ,A" % bad))
    with pytest.raises(RowError) as caught:
        table.record(1)
    assert (caught.value.kind, table.where(1)) == (kind, f"{name}:3")
    assert table.record(0) == table.record(2) == good


def test_an_oversized_arrow_row(load, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROW_BYTES", 1000)
    write_stream(pa.table({"image": [b"x", bytes(2000)]}), "a.arrow")
    (table,) = load("a.arrow")
    assert table.record(0) == {"image": b"x"}
    with pytest.raises(RowError, match="row too large"):
        table.record(1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.jsonl", None, "no such file"),
        ("data/train.jsonl", None, "no such file"),
        ("shards/*.parquet", None, "no such file"),
        ("./data/set", None, "no such file"),
        ("a.jsonl", "\n\n", "has no rows"),
        ("a.json", '[\n{"a": 1},\n{"a" 2}]', "a.json:3: invalid JSON"),
        ("a.json", '[\n{"a": 1},', "never closes"),
        ("a.json", "[" * 9000, "row too deep"),
        ("a.csv", 'question,answer\nQ,"open\nR,B\n', "a.csv:2: a quote is not closed"),
        ("a.csv", "question,Answer,answer\nQ,A,B\n", "2 columns named 'answer'"),
        ("a.csv", "question\nQ".encode("utf-16"), "a.csv:1 is not UTF-8 text. Save the file as UTF-8"),
        ("a.jsonl", '{"a": 1}\n'.encode("utf-16-le"), "a.jsonl:1 is not UTF-8"),
        ("a.csv", b"question\nQ\ncaf\xe9", "a.csv:3 is not UTF-8"),
        ("a.json", b'[\n{"a": "caf\xe9"}]', "a.json:2 is not UTF-8"),
        ("a.json", '// Mine\n[\n{"a": 1},\n{"a": 2}\n]', "a.json:1: invalid JSON.*no comments"),
        ("a.json", '/* Mine */ {\n"a": [\n1]\n}', "a.json:1: invalid JSON.*no comments"),
        ("a.csv", "a.png,Q,A\nb.png,R,B", "a.csv:1 is a row, and no header"),
        ("a.jsonl", gzip.compress(b"{}", mtime=0), "compressed"),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0)[:-9], "cut short"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("notes.md", "# Notes", "not a data file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unusable_files_name_the_cause(load, name, content, message):
    with pytest.raises(UserError, match=message):
        load(name, content)


def test_a_csv_row_with_a_known_word_is_not_the_header(load):
    assert records(load("a.csv", "file,kind\na.png,text\n")) == [{"file": "a.png", "kind": "text"}]


def test_too_deep_a_parquet_file(load):
    value = 1
    for _ in range(70):
        value = {"a": value}
    pyarrow.parquet.write_table(pa.Table.from_pylist([value]), "a.parquet", store_schema=False)
    with pytest.raises(UserError, match="Flatten its rows"):
        load("a.parquet")


def test_a_mapped_csv_answer_stays_as_written(load):
    tables = load("a.csv", 'Problem,Box,tags\nQ,"[1,2]","[1,2]"\n', columns={"question": "Problem", "answer": "Box"})
    assert records(tables) == [{"problem": "Q", "box": "[1,2]", "tags": [1, 2]}]


def test_folders_globs_and_splits(load, tmp_path):
    for name in ("set/data/train-1", "set/data/train-0", "set/data/val-0", "shards/b", "shards/a"):
        load(f"{name}.jsonl", json.dumps({"id": name.split("/")[-1]}))
    (tmp_path / "shards/LICENSE.txt").write_text("Free")

    def ids(*args, **options):
        return [record["id"] for record in records(load(*args, **options))]

    assert ids("shards") == ["a", "b"]
    assert ids("set") == ["train-0", "train-1"]
    assert ids("set", use="validation") == ids("set", split="val") == ["val-0"]
    assert ids("**/*-0.jsonl") == ["train-0", "val-0"]
    with pytest.raises(UserError, match="no split 'test'.*train, validation"):
        load("set", use="test")
    with pytest.raises(UserError, match="Did you mean 'a.jsonl'"):
        load("shards/a.json")
    load("set/data/extra.jsonl", LINES[0])
    with pytest.raises(UserError, match="Cannot tell which split set/data/extra.jsonl"):
        load("set")


def test_rows_that_are_named_for_one_split_serve_as_no_other(load):
    load("set/train.jsonl", LINES[0])
    for use in ("validation", "test"):
        with pytest.raises(UserError, match=f"no split '{use}'. Set the source's `split` to one of: train"):
            load("set", use=use)
    assert records(load("set", use="test", split="train")) == records(load("set", use="predict")) == RECORDS[:1]
    with pytest.raises(UserError, match="one table. Remove `split`"):
        load("set/train.jsonl", split="test")
    for name in ("a/holdout.jsonl", "b/train_val.jsonl"):
        load(name, LINES[1])
        load(f"{name[0]}/train.jsonl", LINES[0])
        with pytest.raises(UserError, match=f"Cannot tell which split {name}"):
            load(name[0])


def test_a_column_without_a_name_is_kept(load):
    assert records(load("a.csv", ",question,,answer\n0,Q,x,A")) == [{"question": "Q", "column_3": "x", "answer": "A"}]


def test_datasets_folders(load, tmp_path):
    import datasets

    mixed = [{"role": "user", "content": [{"type": "image"}]}, {"role": "assistant", "content": "A"}]
    row = {"image": {"bytes": image_bytes(noise()), "path": None}, "messages": mixed}
    message = {"role": datasets.Value("string"), "content": datasets.Json()}
    features = datasets.Features({"image": datasets.Image(), "messages": datasets.List(message)})
    splits = {"train": datasets.Dataset.from_list(RECORDS), "val": datasets.Dataset.from_list([row], features)}
    datasets.DatasetDict(splits).save_to_disk("saved", num_shards={"train": 2})
    assert records(load("saved")) == records(load("saved/train", use="test")) == RECORDS
    assert records(load("saved", use="validation")) == records(load("saved", split="val")) == [row]
    assert load("saved")[0].folder == tmp_path / "saved"


def test_hub_datasets(load, tmp_path, monkeypatch):
    import datasets

    load("remote.jsonl", "\n".join(LINES))

    def hub(path, name, split):
        if (path, name) != ("someone/set", "small"):
            raise datasets.exceptions.DatasetNotFoundError("not on the Hub")
        builder = datasets.load_dataset_builder("json", data_files={"val": "remote.jsonl"}, cache_dir=tmp_path / "hf")
        builder.download_and_prepare()
        return builder.as_dataset(split)

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets, "load_dataset", hub)
    (table,) = load("someone/set", use="validation", subset="small")
    assert (records([table]), table.where(0), table.folder) == (RECORDS, "someone/set[val] row 1", None)
    assert records(load("someone/set", split="val[1:]", subset="small")) == RECORDS[1:]
    with pytest.raises(UserError, match="no file or folder here.*not on the Hub"):
        load("someone/other")


def test_conversions_are_kept_until_the_file_changes(load, tmp_path):
    (first,) = load("data/a.csv", as_csv())
    kept = {path: path.stat().st_ino for path in tmp_path.glob(".cache/tables/*")}
    assert load("data/a.csv")[0].fingerprint == first.fingerprint
    assert len(kept) == 2 and kept == {path: path.stat().st_ino for path in kept}
    assert os.listdir("data") == ["a.csv"]
    (second,) = load("data/a.csv", "question\nQ")
    assert second.fingerprint != first.fingerprint
    assert records([second]) == [{"question": "Q"}]


def test_a_file_that_changes_while_in_use_is_not_misread(load):
    (table,) = load("a.jsonl", "\n".join(LINES))
    load("a.jsonl", LINES[1])
    with pytest.raises(UserError, match="changed while it was in use"):
        table.record(0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_share_tables_and_a_cache(load, tmp_path):
    rows = [{"id": number} for number in range(3000)]
    write_stream(pa.Table.from_pylist(rows[:50]), "a.arrow")
    tables = load("a.jsonl", "\n".join(map(json.dumps, rows))) + load("a.arrow")
    (tmp_path / "a.json").write_text(json.dumps(rows))
    expected = records(tables)
    assert records(pickle.loads(pickle.dumps(tables))) == expected == rows + rows[:50]
    assert len(pickle.dumps(tables)) < 3000

    def work():
        sys.exit(records(load("a.json") + tables) != rows + expected)

    workers = [multiprocessing.get_context("fork").Process(target=work) for _ in range(3)]
    for worker in workers:
        worker.start()
    assert [worker.join() or worker.exitcode for worker in workers] == [0, 0, 0]


def test_many_shards_keep_few_files_open(load, tmp_path):
    for number in range(150):
        (tmp_path / f"{number:03}.jsonl").write_text(json.dumps({"id": 2 * number + 1}))
        write_stream(pa.table({"id": [2 * number]}), f"{number:03}.arrow")
    before = psutil.Process().num_fds()
    tables = load(".")
    assert [record["id"] for record in records(tables)] == list(range(300))
    assert psutil.Process().num_fds() <= before + 64


def test_readers_import_no_heavy_library():
    code = (
        "import sys; from vl_lightning.data import containers, layouts, media;"
        "print({'torch', 'transformers', 'datasets'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
