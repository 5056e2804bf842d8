"""GRPO runs on a server, and rows with every kind of picture."""

from chats import chat, write_rows
from media_files import pdf_bytes
from runs import fit

from vl_lightning import GRPO, VLLM, LoRA


def id_sums(completion_ids, **columns):
    return [sum(ids) / 500 for ids in completion_ids]


def served_fit(base, rows, root, url, objective=(), model=(), data=(), engine=(), kind=GRPO, **options):
    """Short answers from the server at `url`, or with None from the model that trains."""
    engine = url and VLLM(url, **dict(engine))
    made = kind([id_sums], **{"generations": 2, "max_new_tokens": 2, "engine": engine} | dict(objective))
    settings = {"objective": made, "lora": LoRA(r=4, alpha=4)} | dict(model)
    return fit(base, rows, root, settings, data, **options)


def text_rows(folder, count=4):
    return write_rows(folder / "text.jsonl", [chat(f"Say {number}", "x") for number in range(count)])


def media_rows(mixed, folder, takes_video=True):
    """Text, several images, a page, a clip from the middle of a video beside an image, and a video twice."""
    (folder / "page.pdf").write_bytes(pdf_bytes(("0.3 g 0 0 60 30 re f", "")))
    rows = [mixed[1], mixed[4], chat("Page: <image>", "x", images=[str(folder / "page.pdf")])]
    if takes_video:
        clip = mixed[3]["videos"]
        rows.append(chat("See <video> and <image>", "x", videos=clip, images=mixed[7]["images"], start=0.6, end=2.4))
        rows.append(chat("<video><video>Alike?", "x", videos=clip * 2))
    return write_rows(folder / "media.jsonl", rows)
