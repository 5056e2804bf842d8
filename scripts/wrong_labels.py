"""Plants wrong labels in a folder of classes, and counts how many of them a run then suspects. See docs/beans.md."""

import argparse
import json
import random
from pathlib import Path


def plant(classes: Path, output: Path, share: float, seed: int) -> None:
    """Writes a row for each photo. Its `id` is its path in `classes`, and so begins with its true class."""
    photos = sorted(path for path in classes.glob("*/*") if not path.name.startswith("."))
    names = sorted({photo.parent.name for photo in photos})
    chance = random.Random(seed)
    planted = set(chance.sample(photos, round(share * len(photos))))
    with output.open("x", encoding="utf-8") as file:
        for photo in photos:
            answer = photo.parent.name
            if photo in planted:
                answer = chance.choice([name for name in names if name != answer])
            row = {"id": photo.relative_to(classes).as_posix(), "image": str(photo.resolve()), "answer": answer}
            file.write(json.dumps(row) + "\n")
    print(f"Wrote {output}: {len(planted)} of its {len(photos)} labels are wrong.")


def count(rows: Path, run: Path) -> None:
    planted = {row["id"] for row in _lines(rows) if row["answer"] != row["id"].partition("/")[0]}
    suspects = [line["id"] for line in _lines(run / "suspects.jsonl")]
    for top in (len(planted), 2 * len(planted)):
        print(f"The first {top} suspects hold {len(planted.intersection(suspects[:top]))} of {len(planted)}.")


def _lines(path: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    planting = commands.add_parser("plant")
    planting.add_argument("classes", type=Path, help="a folder with a folder of photos for each class")
    planting.add_argument("output", type=Path, help="a new JSONL file")
    planting.add_argument("--share", type=float, default=0.05)
    planting.add_argument("--seed", type=int, default=0)
    counting = commands.add_parser("count")
    counting.add_argument("rows", type=Path, help="the file that `plant` wrote")
    counting.add_argument("run", type=Path, help="the folder of a run that trained on it")
    arguments = vars(parser.parse_args())
    {"plant": plant, "count": count}[arguments.pop("command")](**arguments)
