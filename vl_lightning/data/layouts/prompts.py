"""Records for an objective that samples its own answers, as other trainers write them."""

from collections.abc import Callable
from typing import Any

from vl_lightning.data.layouts import keys
from vl_lightning.data.layouts.draft import Draft
from vl_lightning.data.layouts.remedies import columns_line, ignore_line
from vl_lightning.data.layouts.values import Record, as_text, is_blank, present, structure_in
from vl_lightning.data.layouts.watched import peek
from vl_lightning.data.limits import brief
from vl_lightning.errors import RowError


def adopt_prompt_keys(known: Record) -> str | None:
    """EasyR1's `problem`, and the reference as TRL, ms-swift or verl name it. Returns the reference's own name."""
    if not is_blank(peek(known, "problem")) and not present(known, (*keys.CHAT, *keys.QUESTION)):
        known["question"] = known.pop("problem")
    if present(known, (*keys.ANSWER, "answers", "detections")):
        return None
    if isinstance(peek(known, "reward_model"), dict):
        name = "reward_model.ground_truth"
        reference = known["reward_model"].get("ground_truth")
    else:
        name = present(known, ("solution", "ground_truth")) or "solution"
        reference = known.pop(name, None)
    if is_blank(reference):
        return None
    known["answer"] = reference
    return name


def refuse_two_references(turn: Draft, reference: Any, name: str) -> None:
    """A chat's last answer may be the reference, an old answer, or the beginning of one."""
    if turn.text.strip() == as_text(reference, name).strip():
        return
    detail = f"the chat ends in the assistant turn {brief(turn.text)}, and `{name}` is {brief(reference)}"
    remedy = (
        f"If that turn is an old answer, drop it with {columns_line({'answer': name})}. If it is the right one, add "
        f"{ignore_line(name.partition('.')[0])}. A turn cannot be continued: move such text into the question."
    )
    raise RowError("two references", detail, remedy)


def refuse_tools(known: Record, is_ignored: Callable[[tuple[str, ...]], bool]) -> None:
    """verl's rows name the tools and the loop that their episodes need."""
    extra = peek(known, "extra_info")
    extra = structure_in(extra) if isinstance(extra, str) else extra
    needs = []
    for path, owner in (((), known), (("extra_info",), extra if isinstance(extra, dict) else {})):
        needs += [(*path, key) for key in ("tools_kwargs", "interaction_kwargs") if _has_entries(peek(owner, key))]
    if not str(peek(known, "agent_name") or "single_turn").startswith("single_turn"):
        needs.append(("agent_name",))
    if names := [".".join(path) for path in needs if not is_ignored(path)]:
        detail = f"the row asks for tools in `{'` and `'.join(names)}`, and nothing in this run reads that"
        remedy = f"Let an environment's `reset` name these keys, or to train without them add {ignore_line(*names)}."
        raise RowError("tools not run", detail, remedy)


def _has_entries(value: Any) -> bool:
    return isinstance(value, dict) and any(entry is not None for entry in value.values())
