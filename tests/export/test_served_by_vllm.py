"""The command that an export prints, run as vLLM's real preprocessing server."""

import pytest
from media_files import noise, write_image, write_video
from serving import ODD_TEXT, Printed, asked_ids, media_part, posted, rendering, short_run, vllm_python

from vl_lightning import LoRA, load

pytestmark = [
    pytest.mark.release,
    pytest.mark.skipif(not vllm_python(), reason="needs the environment of scripts/install_vllm_cpu.sh"),
]

RENDER = "/v1/chat/completions/render"
SAMPLING = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.1, "stop": ["'", *"abcd"]}
SIZES = {"max_pixels": 100 * 100, "video_max_pixels": 64 * 64, "video_fps": 1.5, "video_max_frames": 7}
SCHEMA = {"type": "object", "properties": {"total": {"type": "number"}, "it's": {"type": "string"}}}
CASES = {
    "qwen2_vl": (True, SAMPLING, SIZES),
    "qwen2_5_vl": (True, {}, {}),
    "qwen2_5_vl-adapter": (False, {}, SIZES),
    "qwen3_vl-adapter": (False, SAMPLING, SIZES),
    "qwen3_5": (True, {}, SIZES),
    "qwen4_moe": (True, {"thinking": True, "json_schema": SCHEMA}, {}),
    "smolvlm-adapter": (False, {}, {"max_pixels": 64 * 64}),
}
NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0, "stop": []}


@pytest.mark.parametrize("case", CASES)
def test_vllm_asks_as_validation_did(models, tmp_path, case):
    family = case.removesuffix("-adapter")
    merge, generation, sizes = CASES[case]
    data = sizes | {"system": ODD_TEXT, "prompt": "Look: {question} Be short."}
    run = short_run(models(family), tmp_path, generation, data, {"lora": LoRA(r=20)})
    printed = Printed(run, tmp_path / "it's, $HOME", merge)
    assistant = load(run)
    photo = tmp_path / "photo.png"
    write_image(photo, 300, 170)
    media = [photo]
    if family != "smolvlm":  # vLLM takes no videos for it
        for seconds in (0.5, 3.5, 12):
            frames = [noise(160, 96, seed) for seed in range(int(seconds * 8))]
            media.append(write_video(tmp_path / f"{seconds}.mp4", frames, 8))

    with rendering(printed.vllm, tmp_path / "server.log") as client:
        for path in media:  # this server loads no adapter, so it knows none by name
            rendered = posted(client, RENDER, printed.request("What?", path) | {"model": None})
            assert rendered["token_ids"] == asked_ids(assistant, "What?", path), path.name
        assert rendered["sampling_params"].get("stop", []) == generation.get("stop", [])
        constraint = rendered["sampling_params"].get("structured_outputs") or {}
        assert constraint.get("json") == generation.get("json_schema")

        def bare(*first, **options):
            content = [media_part(photo), {"type": "text", "text": "Look: What? Be short."}]
            messages = [*first, {"role": "user", "content": content}]
            return posted(client, RENDER, {"messages": messages} | options)

        by_default = bare()
        assert by_default["token_ids"] == asked_ids(assistant, "What?", photo)
        for system in ("Mine.", ""):
            given = bare({"role": "system", "content": system})
            assert given["token_ids"] == asked_ids(assistant, "What?", photo, system)
        thinking = not generation.get("thinking")
        switched = bare(chat_template_kwargs={"enable_thinking": thinking})
        assert switched["token_ids"] == asked_ids(assistant, "What?", photo, thinking=thinking)

    settings = NEUTRAL | by_default["sampling_params"]
    expected = NEUTRAL | {"temperature": 0.0, "max_tokens": 4, "skip_special_tokens": False}
    expected |= {name: value for name, value in generation.items() if name in NEUTRAL and name != "stop"}
    assert {name: settings.get(name) for name in expected} == expected
