"""Requests to the server, each with a bound on its time and its attempts."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx

from vl_lightning.console import printable
from vl_lightning.metrics.server import ask, excerpt, key_in
from vl_lightning.rollouts.engine import EngineError, Value

GENERATE = "/inference/v1/generate"
LOAD = "/v1/load_lora_adapter"
UNLOAD = "/v1/unload_lora_adapter"
HEALTH = "/health"
GO_ON = "Check the server, and run this again: it resumes, also with another url or no engine."

_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 30.0
_REMEDIES = {
    (LOAD, 404): "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, where it can read the run's folder.",
    (LOAD, 500): "It needs --enable-lora, and a --max-lora-rank of at least model.lora.r.",
    (GENERATE, 400): "It needs --trust-request-mm-kwargs, and a --max-model-len that holds a row and its answer.",
    (GENERATE, 403): "Start it with --enable-scale-out.",
    (GENERATE, 404): "It needs --enable-scale-out. If it has lost the step's adapter in a restart, run again.",
}


@dataclass(frozen=True)
class Client:
    url: str
    api_key_env: str | None
    timeout: float
    retries: int

    async def call(self, route: str, request: dict[str, Any] | None = None) -> httpx.Response:
        """Tries again after a lost connection, a timeout, or a status that may pass. Raises EngineError in the end."""
        key = key_in(self.api_key_env)
        for attempt in range(self.retries + 1):
            if attempt:
                await asyncio.sleep(min(_FIRST_PAUSE * 2 ** (attempt - 1), _LONGEST_PAUSE))
            try:
                response = await asyncio.wait_for(ask(self.url + route, request, key), self.timeout)
            except TimeoutError:
                fault = f"vLLM at {self.url} gave no answer within the engine's timeout of {self.timeout:g} s. {GO_ON}"
            except ConnectionError as error:
                fault = f"vLLM is not there: {error}. {GO_ON}"
            else:
                status = response.status_code
                if status == 200 or route == HEALTH and status < 500:  # a proxy may not pass that route on
                    return response
                remedy = "Give its key by api_key_env." if status == 401 else _REMEDIES.get((route, status), GO_ON)
                fault = f"vLLM at {self.url}{route} answered {status}: {excerpt(response, key)}. {remedy}"
                if status < 500 and status != 429:
                    break
        raise EngineError(printable(fault))


def finished(work: Coroutine[None, None, Value]) -> Value:
    """On a thread of its own, since in a notebook this one has a running loop."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()
