"""Folders of data as users have them, and the rows that they give."""

import json

from data_sets import attached
from media_files import write_image


def write(root, files):
    """None stands for an image of 200 x 100."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            write_image(path, 200, 100)
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))


class Reader:
    """Gives each usable row as (media count, question, answer), and then the problems as (where, kind)."""

    def __init__(self, models, root):
        self.models = models
        self.root = root

    def __call__(self, path, family="qwen3_vl", use="train", **source):
        self.data = attached(self.models(family), **{"train": None, use: {"path": path} | source})
        self.dataset = self.data.dataset(use)
        self.problems = list(self.dataset.problems.values())
        self.samples = list(map(self.dataset.sample, range(len(self.dataset))))
        text_of = self.data.encoder.chat.text_of
        rows = [(len(item.media), *(text_of(turn, item.media) for turn in item.row.turns)) for item in self.samples]
        return rows + [(problem.where.removeprefix(f"{self.root}/"), problem.kind) for problem in self.problems]

    def answers(self, *arguments, **options):
        """Each usable row's last text, and then each problem's kind."""
        return [row[-1] for row in self(*arguments, **options)]

    @property
    def images(self):
        return [str(item.row.media[0].source).removeprefix(f"{self.root}/") for item in self.samples]

    @property
    def notes(self):
        return "\n".join(self.dataset.notes)
