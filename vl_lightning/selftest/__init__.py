"""Checks every fast path on the device at hand against stock transformers + PEFT, with small random models."""
