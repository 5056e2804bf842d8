"""Downloads from the Hugging Face Hub, and what its errors mean."""

import glob
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from huggingface_hub import errors, snapshot_download

from vl_lightning.errors import UserError, require
from vl_lightning.files import read_json

Result = TypeVar("Result")

FIRST_STAGE = "base"
"""The folder in a repository that holds the merged model which its adapter was trained on."""
RETRY_SECONDS: tuple[float, ...] = (1, 2, 4, 8, 16)
_LONGEST_PAUSE = 300
_BUSY = (408, 429, 500, 502, 503, 504)

# In these patterns `*` also matches a slash.
_SMALL_FILES = ["*.json", "*.jinja", "*.txt"]
_WEIGHTS = ["adapter_model.safetensors", "heads.safetensors", "module.safetensors", "model.safetensors"]
_FOR_A_MERGE = ["LICENSE*", "NOTICE*", "additional_chat_templates/*.jinja"]


def model_folder(name: str, key: str, weights: bool = False, revision: str | None = None) -> Path:
    """A local folder as it is, or the files of a Hub repository that loading needs. `key` is the name's setting."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    require(
        is_hub_id(name), f"{key}: there is no folder {name!r}. Give a model's folder or a Hub id such as Qwen/<name>."
    )
    try:
        folder = _download(name, revision, _SMALL_FILES, ["*/*"])
        if weights:
            _download(name, folder.name, _weight_patterns(folder), ["model*/*"])
    except UserError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors beside its own
        raise UserError(f"{key}: {name!r} is no folder here. {explain(error, name, revision)}") from error
    return folder


def is_hub_id(name: str) -> bool:
    return name.count("/") == 1 and name[0] not in "./~" and not Path(name).parent.is_dir()


def _download(name: str, revision: str | None, wanted: list[str], unwanted: list[str]) -> Path:
    call = partial(snapshot_download, name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted)
    return Path(patiently(call, is_busy))


def _weight_patterns(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    if index.is_file():
        shards = [glob.escape(shard) for shard in set(read_json(index).get("weight_map", {}).values())]
    else:
        shards = ["model*.safetensors"]
    patterns = [*_WEIGHTS, *shards, *_FOR_A_MERGE]
    if _has_first_stage(folder):
        patterns.append(f"{FIRST_STAGE}/*")
    return patterns


def _has_first_stage(folder: Path) -> bool:
    description = folder / "vl_lightning.json"
    return description.is_file() and read_json(description).get("base_nearby") == FIRST_STAGE


def patiently(
    call: Callable[[], Result], may_pass: Callable[[BaseException], bool], retries: int | None = None
) -> Result:
    """Calls again after an error that may pass. The client does so for some of its requests only."""
    for seconds in RETRY_SECONDS[:retries]:
        try:
            return call()
        except Exception as error:
            if not may_pass(error):
                raise
            time.sleep(max(seconds, _pause_asked_for(error)))
    return call()


def is_busy(error: BaseException) -> bool:
    return status_of(error) in _BUSY


def is_unreachable(error: BaseException) -> bool:
    """By name, as the client's HTTP library differs between its releases."""
    kinds = [kind for cause in _causes(error) for kind in type(cause).__mro__]
    return any(kind.__name__ == "TransportError" for kind in kinds)


def status_of(error: BaseException) -> int | None:
    answered = _find(error, errors.HfHubHTTPError)
    return answered.response.status_code if answered else None


def explain(error: BaseException, name: str, revision: str | None = None) -> str:
    """The cause and its remedy."""
    status = status_of(error)
    login = "log in with `hf auth login` or HF_TOKEN"
    if _find(error, errors.GatedRepoError):
        lack = "you are not logged in" if status == 401 else "your account has no access"
        return f"{name} is gated, and {lack}. Ask for access on its page on the Hub, and {login}."
    if _find(error, errors.RevisionNotFoundError):
        return f"{name} has no branch, tag or commit {revision!r}. Correct the revision."
    if _find(error, errors.RepositoryNotFoundError):
        return f"The Hub has no {name} that you may see. Check the name; if it is private, {login}."
    if _find(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, and this needs the Hub. Unset it, or use a machine that has a network."
    if is_unreachable(error):
        return f"The Hub cannot be reached ({_reason(error)}). Check the network, and any proxy or HF_ENDPOINT."
    if status in _BUSY:
        return f"The Hub is busy or down (HTTP {status}), and stayed so. Try again later."
    if status in (401, 403):
        return f"The Hub refused (HTTP {status}). Get a token with the right to do this in {name}, and {login}."
    return f"{_reason(error).rstrip('.')}."


def _pause_asked_for(error: BaseException) -> float:
    answered = _find(error, errors.HfHubHTTPError)
    seconds = answered.response.headers.get("Retry-After", "") if answered else ""
    return min(int(seconds), _LONGEST_PAUSE) if seconds.isdecimal() else 0


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Without a cached copy, the client reports every failure as a missing file."""
    while error is not None:
        yield error
        error = error.__cause__


def _find(error: BaseException, kind: type[Result]) -> Result | None:
    return next((cause for cause in _causes(error) if isinstance(cause, kind)), None)


def _reason(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    return " ".join(str(error).split())[:1000] or type(error).__name__
