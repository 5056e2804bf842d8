"""A working folder with the files that the manual's examples name, and those examples at a small size."""

import re
import shutil

import yaml
from chats import write_rows
from folders import write
from invoices import write_invoices
from manual import CHECKOUT, blocks
from matches import matches_of
from media_files import write_image
from post_training import pairs_of, thumbs_of

_PUBLISHED = re.compile(r"Qwen/Qwen3-VL-(Embedding-\w+|[\w-]+-Instruct)")
_SMOLVLM = re.compile(r"HuggingFaceTB/SmolVLM-256M-Instruct")
_RECIPE = re.compile(r"--config (\w+)(?![\w./-])")
_KITE = {"label": "kite", "shape_type": "rectangle", "points": [[10, 10], [90, 60]]}


def fill(folder, base, mixed_rows):
    rows = [row | {"stars": number % 2 * 4} for number, row in enumerate(mixed_rows)]
    for name in ("train.jsonl", "val.jsonl", "grown.jsonl"):
        write_rows(folder / name, rows)
    write_rows(folder / "pairs.jsonl", pairs_of(mixed_rows))
    write_rows(folder / "thumbs.jsonl", thumbs_of(mixed_rows))
    write_rows(folder / "matches.jsonl", matches_of(mixed_rows))
    shutil.copy(rows[0]["images"][0], folder / "photo.png")
    shutil.copy(rows[3]["videos"][0], folder / "clip.mp4")
    write_invoices(folder)
    leaves = [f"{split}/{name}/PHOTO.jpg" for split in ("train", "validation") for name in ("healthy", "bean_rust")]
    for seed, name in enumerate([*leaves, "new_photos/a.png", "images/a.jpg"]):
        write_image(folder / name, seed=seed)
    asked = [{"image_name": "a.jpg", "question": "Is it?", "answer": "Yes", "answer_type": "CLOSED"}]
    write(folder, {"trainset.json": asked, "testset.json": asked})
    write(folder, {"export/a.png": None, "export/a.json": {"imagePath": "a.png", "shapes": [_KITE]}})

    model = {"name_or_path": str(base), "generation": {"max_new_tokens": 2}}
    data = {"train": "train.jsonl", "val": "val.jsonl", "num_workers": 0}
    config = {"model": model, "data": data, "trainer": {"max_steps": 2}}
    sampled = {"class_path": "GRPO", "init_args": {"rewards": ["anls"], "generations": 2, "max_new_tokens": 2}}
    write(folder, {"my.yaml": config, "my-run.yaml": config})
    write(folder, {"my-grpo.yaml": config | {"model": model | {"objective": sampled}}})
    [sweep] = [code for _, code in blocks(CHECKOUT / "docs/slurm.md", "") if code.startswith("--")]
    write(folder, {"sweep.txt": sweep, "rating.py": blocks(CHECKOUT / "docs/heads.md", "python")[0][1]})


def made_small(code, models):
    """With small models for the published ones. It writes a short copy of each recipe into the working folder."""

    def short_recipe(match):
        recipe = yaml.safe_load(made_small((CHECKOUT / f"configs/{match[1]}.yaml").read_text(), models))
        recipe["model"]["generation"] = recipe["model"].get("generation", {}) | {"max_new_tokens": 2}
        recipe["trainer"] |= {"max_steps": 2, "val_check_interval": None}
        if "SmolVLM" in (CHECKOUT / f"configs/{match[1]}.yaml").read_text():
            recipe["data"]["max_pixels"] = 4096
        with open(f"small_{match[1]}.yaml", "w") as file:
            yaml.safe_dump(recipe, file)
        return f"--config small_{match[1]}.yaml"

    code = _PUBLISHED.sub(lambda _: str(models()), code)
    code = _SMOLVLM.sub(lambda _: str(models("idefics3")), code)
    return _RECIPE.sub(short_recipe, code)
