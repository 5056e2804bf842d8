"""The demos' model and data. In a config, "demo:NAME" stands for a file that is made in the run's folder."""

from pathlib import Path

from vl_lightning.errors import require_choice
from vl_lightning.files import atomic_folder, locked

PREFIX = "demo:"
_MADE_FROM = {"guesser": ("model", "colours"), "box_guesser": ("model", "boxes")}


def made_path(name: str, root: Path) -> Path:
    from vl_lightning.demo import box, clips, post_training, shapes
    from vl_lightning.families.qwen.small import make_model

    makers = {"model": make_model, "shapes": shapes.make_shapes, "clips": clips.make_clips}
    makers |= {"colours": post_training.make_colours, "guesser": post_training.make_guesser}
    makers |= {"boxes": box.make_boxes, "box_guesser": post_training.make_guesser}
    kind, _, file = name.removeprefix(PREFIX).partition("/")
    needed = [made_path(PREFIX + other, root).resolve() for other in _MADE_FROM.get(kind, ())]
    require_choice(f"The demo file in {name!r}", kind, makers)
    root.mkdir(parents=True, exist_ok=True)
    with locked(root / ".lock") as is_alone:
        if not (root / kind).exists():
            with atomic_folder(root / kind, contested=not is_alone) as draft:
                makers[kind](draft, *needed)  # type: ignore[operator]
    return root / kind / file
