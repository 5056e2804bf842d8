"""A server with vLLM's routes for rollouts. It samples from stock transformers + PEFT, with what it is sent."""

import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import torch
from chats import as_published, stock_model
from PIL import Image
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

GENERATE = "/inference/v1/generate"
LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"
_VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"


def frames_in(part):
    files = part["url"].partition(",")[2].split(",")
    return [Image.open(io.BytesIO(base64.b64decode(file))).convert("RGB") for file in files]


class StandIn:
    """`fault(route, request)` may give a status to fail with, or 0 to drop the line. `edit` may change a reply."""

    def __init__(self, base, processed=False, fault=lambda route, request: None, edit=lambda reply: None):
        self.base = base
        self.processed = processed
        self.fault = fault
        self.edit = edit
        self.processor = AutoProcessor.from_pretrained(base)
        self.adapters = {}
        self.log = []
        self.keys = set()
        self._lock = threading.Lock()

    def sent(self, route):
        return [request for path, request in self.log if path == route]

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.request_queue_size = 128
        self._server.server_bind()
        self._server.server_activate()
        self._server.stand_in = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def reply(self, route, request):
        self.log.append((route, request))
        if (status := self.fault(route, request)) is not None:
            return status, {"error": {"message": f"failed for {sorted(map(str, self.keys))}"}}
        with self._lock, torch.no_grad():
            if route == LOAD:
                self.adapters[request["lora_name"]] = stock_model(self.base, request["lora_path"])
            elif route == UNLOAD:
                return (200 if self.adapters.pop(request["lora_name"], None) else 404), {}
            elif route == GENERATE:
                return (200, self._generated(request)) if request["model"] in self.adapters else (404, {})
        return 200, {}

    def _generated(self, request):
        ids, media = self.expanded(request)
        settings = request["sampling_params"]
        model = self.adapters[request["model"]]
        choices = [self._choice(model, ids, media, settings, index) for index in range(settings["n"])]
        reply = {"prompt_token_ids": ids, "choices": choices[::-1]}
        self.edit(reply)
        return reply

    def expanded(self, request):
        """As in vLLM, the processor sees each placeholder alone."""
        rest = list(request["token_ids"])
        ids, tensors = [], {}
        for part in request.get("content_parts", []):
            frames = frames_in(part)
            if part["type"] == "image_url":
                text, media = self.processor.image_token, {"images": frames}
            else:
                given = {"total_num_frames": len(frames), "fps": 1, "frames_indices": list(range(len(frames)))}
                given |= request["media_io_kwargs"]["video"]
                assert given.pop("num_frames") == -1 and len(given["frames_indices"]) == len(frames)
                text, media = _VIDEO, {"videos": [np.stack(frames)], "video_metadata": [VideoMetadata(**given)]}
            options = request["mm_processor_kwargs"] | {"return_tensors": "pt", "add_special_tokens": False}
            made = dict(self.processor(text=[as_published(self.processor, text)], **media, **options))
            target = self.processor.tokenizer.encode(text, add_special_tokens=False)
            place = next(at for at in range(len(rest)) if rest[at : at + len(target)] == target)
            ids += rest[:place] + made.pop("input_ids")[0].tolist()
            rest = rest[place + len(target) :]
            for name in made.keys() - {"attention_mask", "mm_token_type_ids", "video_metadata"}:
                tensors.setdefault(name, []).append(made[name])
        axis = int(hasattr(self.processor, "image_seq_len"))  # SmolVLM's tiles are by row
        return ids + rest, {name: torch.cat(parts, axis) for name, parts in tensors.items()}

    def _has_stopped(self, ids, settings):
        text = self.processor.decode(ids)
        return set(ids) & set(settings["stop_token_ids"]) or any(stop in text for stop in settings.get("stop", ()))

    def _choice(self, model, prompt, media, settings, index):
        generator = torch.Generator().manual_seed(settings["seed"] + index)
        ids, entries = [], []
        while len(ids) < settings["max_tokens"] and not self._has_stopped(ids, settings):
            inputs = {"input_ids": torch.tensor([prompt + ids])}
            if hasattr(model.config, "video_token_id") and "qwen" in model.config.model_type:
                is_image, is_video = (
                    inputs["input_ids"] == getattr(model.config, f"{kind}_token_id") for kind in _KINDS
                )
                inputs["mm_token_type_ids"] = is_image + 2 * is_video
            raw = model(**inputs, **media, use_cache=False).logits[0, -1]
            biased = raw.clone()
            biased[list(map(int, settings["logit_bias"]))] += torch.tensor(list(settings["logit_bias"].values()))
            processed = (biased / settings["temperature"]).log_softmax(0)
            ids.append(int(torch.multinomial(processed.exp(), 1, generator=generator)))
            told = processed if self.processed else raw.log_softmax(0)
            entries.append({"token_id": ids[-1], "logprob": float(told[ids[-1]])})
        reason = "stop" if self._has_stopped(ids, settings) else "length"
        return {"index": index, "token_ids": ids, "logprobs": {"content": entries}, "finish_reason": reason}


_KINDS = ("image", "video")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.stand_in.keys.add(self.headers["Authorization"])
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        status, body = self.server.stand_in.reply(self.path, request)
        if status:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass
