#!/usr/bin/env bash
# Makes .venv-vllm (or $VLLM_VENV) for the release tests: vLLM's request classes and preprocessing, without its kernels.
# It borrows torch and transformers from the active environment, which it leaves as it is.
set -euo pipefail
venv=${VLLM_VENV:-$(dirname "$0")/../.venv-vllm}
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
python -m venv --without-pip "$venv"
python -c "$packages" > "$("$venv/bin/python" -c "$packages")/borrowed.pth"
install=("$venv/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts)
"${install[@]}" --no-deps vllm==0.36.0
"${install[@]}" anthropic blake3 cachetools cbor2 cloudpickle compressed-tensors==0.20.1 'fastapi[standard]>=0.133,<0.137' \
    ijson jsonschema lark==1.2.2 'llguidance<1.8' 'mcp<3' 'meteorjson<4' 'mistral_common[image]' \
    model-hosting-container-standards msgspec opencv-python-headless opentelemetry-exporter-otlp \
    opentelemetry-semantic-conventions-ai oss-harmony outlines_core==0.2.14 partial-json-parser prometheus_client \
    prometheus-fastapi-instrumentator pybase64 python-json-logger pyzmq sentencepiece setproctitle tiktoken watchfiles \
    xgrammar==0.2.9 einops openai psutil py-cpuinfo
