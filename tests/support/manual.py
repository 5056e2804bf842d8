"""The manual's pages, and the code and commands in them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted((CHECKOUT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_VARIABLE = re.compile(r"[A-Z_]+=")
_OURS = r"vl-lightning |python scripts/|scripts/\S+\.sh"
_STARTS_A_COMMAND = re.compile(rf"([A-Z_]+=\S+ )*({_OURS}|(sbatch|srun|salloc|pip|python|pytest|hf|vllm) )")


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    """Without the variables before it, and without its redirection."""
    language: str | None
    """Of its block. None in a sentence or table."""
    output: str | None = None

    @property
    def text(self):
        return " ".join(self.words)


def blocks(page, *languages):
    return [(language, code) for language, code in _BLOCK.findall(page.read_text()) if language in languages]


def commands_in(code, language):
    """Each line of a shell's block is one. In a block with no language, those are that look like one."""
    commands = []
    for line in code.replace("\\\n", "").splitlines():
        if language in ("bash", "sh") or _STARTS_A_COMMAND.match(line):
            parts = [shlex.split(part, comments=True) for part in line.split(" && ")]
            commands += [_command(words, language) for words in parts if words]
    return commands


def commands_of(page):
    found = [item for language, code in blocks(page, "bash", "sh", "") for item in commands_in(code, language)]
    spans = re.findall(r"`([^`\n]+)`", _BLOCK.sub("", page.read_text()))
    return found + [_command(shlex.split(span), None) for span in spans if re.match(f"(srun )?({_OURS})", span)]


def _command(words, language):
    while _VARIABLE.match(words[0]) and len(words) > 1:
        words = words[1:]
    output = None
    if ">" in words:
        *words, _, output = words
    # Of a synopsis, all that is optional is taken.
    is_synopsis = any(word.startswith("[-") or re.match(r"\[[A-Z]+=", word) for word in words)
    words = [word.strip("[]") if is_synopsis else word for word in words if word != "..."]
    return Command(tuple(words), language, output)
