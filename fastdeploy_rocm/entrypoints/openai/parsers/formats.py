"""How each family of models marks its reasoning and its tool calls."""

from dataclasses import dataclass
from typing import Literal

ReasoningState = Literal["off", "may_open", "open"]


def _deepseek_token(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


CALL_BEGIN = _deepseek_token("tool call begin")
CALL_END = _deepseek_token("tool call end")
SEPARATOR = _deepseek_token("tool sep")
FENCE = "```"
JSON_FENCE = "```json"
KEY, KEY_END, VALUE, VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


@dataclass(frozen=True)
class ToolFormat:
    """What lies between an opener and a closer depends on `layout`.

    json: an object with "name" and "arguments", or a list of them.
    separated: for each call CALL_BEGIN, the name, SEPARATOR, the arguments, CALL_END.
    fenced: CALL_BEGIN, "function", SEPARATOR, the name, the arguments in a code fence, CALL_END.
    pairs: the name, and for each argument KEY, its name, KEY_END, VALUE, its value, VALUE_END.
    """

    openers: tuple[str, ...]
    closers: tuple[str, ...]
    layout: Literal["json", "separated", "fenced", "pairs"] = "json"
    bare_list: bool = False  # a list at the start of the answer needs no opener

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that may be special tokens, and that the parser must see."""
        own = {"json": (), "pairs": (KEY, KEY_END, VALUE, VALUE_END)}
        inner = own.get(self.layout, (CALL_BEGIN, SEPARATOR, CALL_END))
        return self.openers + inner + self.closers


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str = "<think>"
    closer: str = "</think>"
    answer_tags: tuple[str, str] | None = None  # around the answer that follows

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that may be special tokens, and that the parser must see."""
        return (self.opener, self.closer, *(self.answer_tags or ()))

    def state(self, prompt: str, enable_thinking: bool) -> ReasoningState:
        """Where a reply to the rendered `prompt` starts."""
        ending = prompt.rstrip()
        # Some templates open the tag whatever they are told, and then the model does reason.
        if ending.endswith(self.opener):
            return "open"
        return "may_open" if enable_thinking and not ending.endswith(self.closer) else "off"


GRANITE = ToolFormat(("<|tool_call|>", "<tool_call>"), ("</tool_call>",), bare_list=True)
HERMES = ToolFormat(("<tool_call>",), ("</tool_call>",))
MISTRAL = ToolFormat(("[TOOL_CALLS]",), ())
_GLM = ToolFormat(HERMES.openers, HERMES.closers, layout="pairs")
FORCED_CALLS = ToolFormat((), (), bare_list=True)
_DEEPSEEK_TAGS = (_deepseek_token("tool calls begin"),), (_deepseek_token("tool calls end"),)
_DEEPSEEK_V3 = ToolFormat(*_DEEPSEEK_TAGS, layout="fenced")
_DEEPSEEK_V31 = ToolFormat(*_DEEPSEEK_TAGS, layout="separated")

TOOL_FORMATS = {
    "granite": GRANITE,
    "hermes": HERMES,
    "qwen": HERMES,
    "qwen25": HERMES,
    "qwen3": HERMES,
    "ernie-x1": HERMES,
    "ernie45": HERMES,
    "glm45": _GLM,
    "mistral": MISTRAL,
    "deepseek-v3": _DEEPSEEK_V3,
    "deepseekv3": _DEEPSEEK_V3,
    "deepseek-v31": _DEEPSEEK_V31,
    "deepseekv31": _DEEPSEEK_V31,
    "deepseek": _DEEPSEEK_V31,
}

_THINK = ReasoningFormat()
_THINK_AND_RESPOND = ReasoningFormat(answer_tags=("<response>", "</response>"))

REASONING_FORMATS = {
    "qwen3": _THINK,
    "deepseek-r1": _THINK,
    "deepseek-v3": _THINK,
    "ernie-45-vl": _THINK,
    "ernie-x1": _THINK_AND_RESPOND,
    "ernie45": _THINK_AND_RESPOND,
    "glm45": _THINK,
}


def detect_tool_format(chat_template: str) -> ToolFormat | None:
    if SEPARATOR in chat_template:
        return _DEEPSEEK_V3 if JSON_FENCE in chat_template else _DEEPSEEK_V31
    if GRANITE.openers[0] in chat_template:
        return GRANITE
    if KEY in chat_template:
        return _GLM
    # Qwen3-Coder and Mistral's later models follow the same openers with something else than JSON.
    if "<function=" in chat_template or "[ARGS]" in chat_template:
        return None
    if MISTRAL.openers[0] in chat_template:
        return MISTRAL
    return HERMES if HERMES.openers[0] in chat_template else None


def detect_reasoning_format(chat_template: str) -> ReasoningFormat | None:
    if all(marker in chat_template for marker in _THINK_AND_RESPOND.markers):
        return _THINK_AND_RESPOND
    return _THINK if any(marker in chat_template for marker in _THINK.markers) else None
