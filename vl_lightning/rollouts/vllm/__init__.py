"""The engine that asks a vLLM server."""
