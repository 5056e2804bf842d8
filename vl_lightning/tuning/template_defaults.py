"""The lines before an exported chat template that make a run's system turn and thinking its defaults.

They are for other programs. We take them off when we load a processor, as our rows say these things themselves.
"""

import re
from typing import TypeVar

from transformers.utils.chat_template_utils import render_jinja_template

_START = "{#- vl_lightning: the defaults of the run -#}\n"
_END = "{#- vl_lightning: the model's template #}\n"
_DEFAULTS = re.compile(rf"\A{re.escape(_START)}.*?^{re.escape(_END)}", re.DOTALL | re.MULTILINE)

_THINKING = """\
{%- if enable_thinking is not defined or enable_thinking is none %}
    {%- set enable_thinking = THINKING %}
{%- endif %}
"""
_SYSTEM = """\
{%- if messages[0]['role'] != 'system' %}
    {%- set messages = [{'role': 'system', 'content': CONTENT}] + messages %}
{%- elif not messages[0]['content'] or messages[0]['content'] == [{'type': 'text', 'text': ''}] %}
    {%- set messages = messages[1:] %}
{%- endif %}
"""
# llama.cpp's Jinja knows no \u escapes, and needs none.
_ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", '"': '\\"', "\n": "\\n", "\r": "\\r"})
_PROBE = "Is this here?"

Template = TypeVar("Template")


def with_defaults(template: str, system: str | None, thinking: bool) -> str:
    """A request's own system turn takes the place of `system`, and an empty one asks for none."""
    lines = ""
    if "enable_thinking" in template:
        lines += _THINKING.replace("THINKING", "true" if thinking else "false")
    if system:
        text = f"'{system.translate(_ESCAPES)}'"
        content = text if _takes_strings(template) else f"[{{'type': 'text', 'text': {text}}}]"
        lines += _SYSTEM.replace("CONTENT", content)
    return _START + lines + _END + template if lines else template


def without_defaults(template: Template) -> Template | str:
    """A processor may also have no template, or several by name."""
    return _DEFAULTS.sub("", template) if isinstance(template, str) else template


def _takes_strings(template: str) -> bool:
    """Some drop a turn whose content is no list of parts."""
    [text], _ = render_jinja_template([[{"role": "user", "content": _PROBE}]], chat_template=template)
    return _PROBE in text
