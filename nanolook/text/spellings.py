"""What the common tools call each part of a conversation. Prompts and training share this table.

It covers OpenAI, trl, axolotl, LLaMA-Factory, ms-swift, nanochat and Spec-Bench.
"""

from typing import Any

from nanolook.errors import UserError, require
from nanolook.storage.cells import decoded
from nanolook.storage.files import require_text

Fields = dict[str, Any]
FACTORS = ("weight", "loss_weight", "loss_scale")  # other tools multiply the loss by these
# Each meaning, and the names of the fields that hold it. An earlier name is preferred.
SPELLINGS = {
    # In a record.
    "messages": ("messages", "conversations", "conversation"),
    "turns": ("turns",),
    "question": ("prompt", "instruction", "query", "question", "problem"),
    "input": ("input", "context", "article"),
    "answer": ("completion", "output", "response", "solution", "answer", "target", "generation"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "variables": ("chat_template_kwargs",),
    "variable": ("enable_thinking", "reasoning_effort"),
    "id": ("id", "question_id"),
    # In a message.
    "role": ("role", "from"),
    "content": ("content", "value", "text"),
    "calls": ("tool_calls", "function_call"),
    "arguments": ("arguments", "parameters", "args"),
    # In either.
    "thought": ("reasoning_content", "reasoning", "thinking"),
    "weight": (*FACTORS, "loss", "train", "training", "kto_tag"),
    # These are refused, for the reasons below.
    "media": ("image", "images", "image_url", "video", "videos", "audio", "audios"),
    "documents": ("documents",),
    "choices": ("choices", "options"),
    "preference": ("chosen", "rejected", "rejected_response", "rejected_messages"),
    "mask": ("train_detail", "loss_mask", "completion_mask", "assistant_masks"),
    "constraint": ("response_format", "logit_bias", "continue_final_message"),
}
_REASONS = {
    "media": "these models read only text; remove such records, or that field",
    "documents": "they have no place in the conversation; write them into a message",
    "choices": "they have no place in the conversation; write them into the question",
    "preference": "training learns single answers; keep the better one as completion, "
    "or name a list of messages in data.text_key",
    "mask": 'an answer is scored whole or not at all; mark it with "weight": 0 or 1',
    "constraint": "generating does not implement it; remove it",
}
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model"),
    "call": ("function_call", "tool_call"),  # its content is a call that the assistant makes
    "tool": ("tool", "observation", "tool_response", "function", "function_response", "ipython"),
}
# The types of the parts that a message's content may be in.
PARTS = {
    "text": ("text", "input_text", "output_text"),
    "thought": ("reasoning", "thinking"),
    "call": ("tool_call",),
}


def meaning_of(name: object, table: dict[str, tuple[str, ...]]) -> str | None:
    spelling = str(name).strip().lower()
    return next((meaning for meaning, names in table.items() if spelling in names), None)


def spelled(fields: Fields, meaning: str) -> Fields:
    """The fields with that meaning. A table gives an absent field as null, or empty."""
    found = {key: fields[key] for key in SPELLINGS[meaning] if key in fields}
    return {key: value for key, value in found.items() if value not in (None, "", [], {})}


def single(fields: Fields, meaning: str) -> tuple[str, Any]:
    """The name and the value of the field with that meaning. The value is None if there is none."""
    first, *others = spelled(fields, meaning).items() or [(SPELLINGS[meaning][0], None)]
    for key, value in others:
        require(value == first[1], f"has both {first[0]} and {key}; keep one")
    return first


def refuse(fields: Fields, *meanings: str) -> None:
    """For fields that would change what a record means, and that nothing here can honour."""
    for meaning in meanings:
        for key, value in spelled(fields, meaning).items():
            require(not decoded(value), f"has {key}, but {_REASONS[meaning]}")


def as_text(value: Any, name: str) -> str:
    require(isinstance(value, str), f"{name} holds no text; give it a string")
    return require_text(value, name)


def as_list(value: Any, name: str) -> list[Any]:
    found = decoded(value)
    if not isinstance(found, list):
        raise UserError(f"{name} is no list; write it as a JSON list")
    return found


def as_object(value: Any, name: str) -> Fields:
    found = decoded(value)
    if not isinstance(found, dict):
        raise UserError(f"{name} is no object; write it as a JSON object, {{...}}")
    return found
