"""Comparing formulas with math-verify, in a process of its own that a model's text cannot stall or take over.

This file is also that process's program, so it imports nothing from the package.
"""

import atexit
import json
import os
import re
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from typing import Any

CPU_SECONDS = 2.0
"""For one pair. Time on the clock would make a score depend on the machine's load."""
_MOST_BYTES = 2 << 30
_FORMULA = re.compile(r"[A-Za-z0-9 \\{}()\[\]^_+\-*/=<>.,:!|%&]{1,400}")
_NUMERAL = re.compile(r"[\d\s.eE+\-/]+")


@lru_cache(maxsize=10_000)
def same_formula(answer: str, truth: str) -> bool:
    """Of two pieces of LaTeX. One that cannot be read, or not in time, equals nothing."""
    if not (_FORMULA.fullmatch(answer) and _FORMULA.fullmatch(truth)) or "__" in answer + truth:
        return False
    return _comparer(os.getpid()).compare(answer, truth)


class _Comparer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._stop)

    def compare(self, answer: str, truth: str) -> bool:
        with self._lock:
            reply = ""
            try:
                process = self._running()
                assert process.stdin and process.stdout
                print(json.dumps([answer, truth]), file=process.stdin, flush=True)
                reply = process.stdout.readline()
            finally:
                if not reply:  # It ran out of time, or we were interrupted and its reply would go to the next pair.
                    self._stop()
            return reply == "True\n"

    def _running(self) -> "subprocess.Popen[str]":
        if self._process is None or self._process.poll() is not None:
            command = [sys.executable, "-P", __file__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            assert self._process.stdout
            if self._process.stdout.readline() != "ready\n":
                raise RuntimeError("math-verify did not start; its error is above. Try: pip install math-verify")
        return self._process

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(OSError):
                self._process.communicate()
        self._process = None


@lru_cache
def _comparer(process_id: int) -> _Comparer:
    """A forked process must not share its parent's pipes."""
    return _Comparer()


def _forbid_code() -> None:
    """SymPy reads strings with `eval`, each after `stringify_expr`. Only numerals get that far."""
    from sympy.parsing import sympy_parser

    stringify = sympy_parser.stringify_expr

    def only_numerals(text: str, *arguments: Any) -> str:
        if not _NUMERAL.fullmatch(text):
            raise ValueError("not a numeral")
        return stringify(text, *arguments)

    sympy_parser.stringify_expr = only_numerals


def _are_equal(answer: str, truth: str) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify

    def parsed(latex: str) -> list[Any]:
        return parse(f"${latex}$", [LatexExtractionConfig()], "no_fallback", "first_match", parsing_timeout=None)

    given = parsed(answer)
    right = parsed(truth)
    if not verify(right, given, timeout_seconds=None):
        return False
    with suppress(TypeError, AttributeError, OverflowError):
        # It rounds to six places, so that any two tiny numbers are equal.
        if abs(size := complex(right[0].doit())) < 1e-3 and "%" not in answer + truth:
            return abs(complex(given[0].doit()) - size) <= abs(size) * 1e-3
    return True


def _serve() -> None:
    import logging

    logging.disable()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # They are for the run, whose end closes stdin.
        signal.signal(number, signal.SIG_IGN)
    replies = sys.stdout
    sys.stdout = sys.stderr
    _are_equal(r"\frac{\sqrt{4}}{2} + x", "x + 1.0")  # The first pair pays for the imports.
    _forbid_code()
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal ends the process, even in the middle of C code.
        print(_are_equal(*json.loads(line)), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
