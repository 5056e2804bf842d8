"""Media behind URLs, on a server of the test's own."""

import logging
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import xxhash
from chats import chat, write_rows
from commands import run_cli
from data_sets import dataset
from media_files import frame_number, image_bytes, noise, numbered_frames, write_video
from short_runs import fit_arguments

from vl_lightning.data import limits, scanning
from vl_lightning.data.dataset import Dataset
from vl_lightning.data.media import download, load_frames, load_image, probe_image
from vl_lightning.data.row import Image, Video
from vl_lightning.data.urls import public_url, without_signatures
from vl_lightning.errors import RowError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        name = unquote(urlsplit(self.path).path[1:])
        server.requests[name] += 1
        if name == "silent":
            server.finished.wait()
        elif name == "to-file":
            self.send_response(302)
            self.send_header("Location", server.local_file)
            self.end_headers()
        elif server.failures[name] > 0:
            server.failures[name] -= 1
            self.send_error(503)
        elif name in server.files:
            self.send_response(200)
            self.send_header("Content-Length", len(server.files[name]))
            if server.gives_etags:
                self.send_header("ETag", f'"{xxhash.xxh64_hexdigest(server.files[name])}"')
            self.end_headers()
            self.wfile.write(server.files[name])
        else:
            self.send_error(404)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "RETRY_WAITS", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.url = f"http://127.0.0.1:{http.server_port}"
        http.files = {f"{number}.bmp": image_bytes(noise(seed=number), "BMP") for number in range(3)}
        http.local_file = (tmp_path / "a.png").as_uri()
        http.requests = Counter()
        http.failures = Counter()
        http.gives_etags = False
        http.finished = threading.Event()
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http
        http.finished.set()
        http.shutdown()


@pytest.fixture
def rows(server, tmp_path):
    return write_rows(tmp_path / "rows.jsonl", [chat("?", "A", image=f"{server.url}/{name}") for name in server.files])


def test_images_videos_and_limits(tmp_path, server, monkeypatch):
    server.files["a b.png"] = image_bytes(noise())
    server.files["clip.mp4"] = write_video(tmp_path / "clip.mp4", numbered_frames(30), 10).read_bytes()
    np.testing.assert_array_equal(load_image(Image(f"{server.url}/a b.png")), noise())
    assert list(map(frame_number, load_frames(Video(f"{server.url}/clip.mp4"), [2, 28]))) == [2, 28]
    monkeypatch.setattr(limits, "MAX_DOWNLOAD_BYTES", 100)
    monkeypatch.setattr(limits, "MAX_SILENT_SECONDS", 0.3)
    causes = {"no": "404", "a b.png": "limit of 100 bytes", "silent": "timed out", "to-file": "protocol"}
    for name, cause in causes.items():
        with pytest.raises(RowError, match=f"download failed: .*{cause}"):
            probe_image(Image(f"{server.url}/{name}"))
    assert (server.requests["no"], server.requests["silent"]) == (1, 3)


def test_retries_are_bounded_and_a_dead_host_soon_gets_none(server):
    server.failures.update({"0.bmp": 2, "1.bmp": 100})
    assert probe_image(Image(f"{server.url}/0.bmp")) == (32, 24)
    for _ in range(5):
        with pytest.raises(RowError, match="503"):
            probe_image(Image(f"{server.url}/1.bmp"))
    assert server.requests == {"0.bmp": 3, "1.bmp": 3 * 3 + 2}


@pytest.mark.parametrize("gives_etags", [False, True])
def test_new_content_behind_a_url_is_noticed(gives_etags, models, server, rows, monkeypatch):
    server.gives_etags = gives_etags
    before = dataset(models(), rows, allow_urls=True)
    key = before.sample(2).media[0].key
    with monkeypatch.context() as patch:
        patch.delattr(scanning.Scanner, "scan")
        if gives_etags:
            patch.setattr(limits, "MAX_DOWNLOAD_BYTES", 0)  # no body is read
        assert dataset(models(), rows, allow_urls=True).media_fingerprint == before.media_fingerprint
    server.files["2.bmp"] = image_bytes(noise(seed=9), "BMP")
    assert before.sample(2).media[0].key != key
    assert dataset(models(), rows, allow_urls=True).media_fingerprint != before.media_fingerprint


def test_a_run_that_goes_on_has_its_rows_whichever_urls_fail(models, server, rows):
    server.failures = Counter({"0.bmp": 100})
    first = dataset(models(), rows, allow_urls=True)
    server.failures = Counter({"2.bmp": 100})
    fresh = dataset(models(), rows, allow_urls=True)
    assert (first.unfetched, fresh.unfetched) == ([0], [2])
    resumed = Dataset(fresh.files, 8192, unfetched=first.unfetched)
    assert resumed.input_rows.tolist() == [1, 2] and resumed.unfetched == [0]
    assert np.array_equal(resumed.columns, first.columns) and np.array_equal(resumed.keys(), first.keys())


def test_a_signature_reaches_no_problem_log_or_cache(models, server, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    server.files |= {"text.png": b"<html>", "empty.png": b""}
    signed = server.url.replace("//", "//SECRET:SECRET@")
    urls = [f"{signed}/{name}?sig=SECRET" for name in ("0.bmp", "gone.png", "text.png", "empty.png", "to-file")]
    urls.append(f"{signed}x/a.png?sig=SECRET")  # no port
    path = write_rows(tmp_path / "rows.jsonl", [chat("?", "A", image=url) for url in urls])
    found = dataset(models(), path, allow_urls=True, cache_dir=tmp_path / "cache")
    assert len(found.problems) == 5 and f"{server.url}/gone.png (404" in found.problems[1].detail
    [media] = found.sample(0).media
    stored = [item.read_bytes() for item in (tmp_path / "cache").rglob("*") if item.is_file()]
    assert "SECRET" not in repr([found.problems, caplog.text, stored, media.key, media.origin, media.files])


def test_signatures_are_cut_from_any_text():
    assert public_url("https://me:p/ss@host:80/a b.png?sig=1") == "https://host:80/a b.png"
    assert public_url("https://host:80/a@2x.png#key") == "https://host:80/a@2x.png"
    text = '{"a": "https://me:p@ss@host/a.png?sig=1&b=2#c", "b": "s3:\\/\\/bucket\\/b?k=1"} Why? me@host'
    assert without_signatures(text) == '{"a": "https://host/a.png", "b": "s3:\\/\\/bucket\\/b"} Why? me@host'


@pytest.mark.slow
def test_a_run_resumes_as_urls_come_and_go_and_writes_no_signature(models, server, tmp_path):
    signed = server.url.replace("//", "//SECRET:SECRET@")
    rows = [chat("?", "A", image=f"{signed}/{name}?sig=SECRET") for name in server.files]
    path = write_rows(tmp_path / "rows.jsonl", rows * 3)
    settings = {"data.train": path, "data.val": path, "data.allow_urls": True, "data.on_error": "skip"}
    settings |= {"data.num_workers": 0, "data.global_batch_size": 1, "model.generation.max_new_tokens": 2}
    written = []
    for steps, failing in [(1, "0.bmp"), (2, "2.bmp")]:
        server.failures = Counter({failing: 1000})
        result = run_cli(*fit_arguments(models(), tmp_path / "run", settings | {"trainer.max_steps": steps}))
        assert result.code == 0, result.err
        written += [result.out.encode(), result.err.encode()]
    assert "checkpoints/" in result.out and "Skipping 3 bad row(s) of data.train" in result.out
    assert 'rows.jsonl:1", "kind": "download failed"' in (tmp_path / "run/skipped.jsonl").read_text()
    written += [item.read_bytes() for item in (tmp_path / "run").rglob("*") if item.is_file()]
    assert not any(b"SECRET" in content for content in written)
