"""Turns a record into a conversation, to train on or to answer.

A field that changes what the record means is honoured or refused. Any other is left alone.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from nanolook.errors import UserError, notice_once, require
from nanolook.storage.cells import decoded, is_chat
from nanolook.text.columns import restored
from nanolook.text.messages import read_messages, weight_in
from nanolook.text.spellings import SPELLINGS, Fields, as_text, refuse, single, spelled
from nanolook.text.tools import read_tools, restore_integers
from nanolook.text.variables import read_variables

SHAPES = "messages, conversations, instruction with output, or prompt with completion"
# These are written for the model, and so they are whole. A question may be a mere note beside them.
_WRITTEN = ("prompt", "instruction")
_RIVALS = ("messages", "turns", "question", "input", "answer", "preference")  # of a named list


@dataclass(frozen=True)
class Conversation:
    messages: list[Fields]
    tools: list[Any] | None = None
    variables: Fields = field(default_factory=dict)  # for the chat template
    later: tuple[str, ...] = ()  # questions to ask one by one, each after the last one's answer

    def after(self, answer: str) -> "Conversation":
        """The conversation up to its next question."""
        turns = [_turn("assistant", answer, "the answer"), _turn("user", self.later[0], "turns")]
        return replace(self, messages=self.messages + turns, later=self.later[1:])


def example_in(record: Fields) -> Conversation | None:
    """The conversation to train on, or None if the record has neither messages nor an answer."""
    record = restored(record)
    refuse(record, "preference")
    messages = _listed_in(record, training=True)
    if not messages:
        key = _answer_key(record)
        if key is None or not (messages := _asked_in(record, key)):
            return None
        messages = _unscored(messages) + _answer_in(record, key)
    elif messages[-1]["role"] != "assistant" and spelled(record, "answer"):
        messages = _unscored(messages) + _answer_in(record, str(_answer_key(record)))
    _refuse_bad_answer(record)
    refuse(record, "mask")
    whole = _completed(record, messages, training=True)
    is_left_out = weight_in(record) is False
    return replace(whole, messages=_unscored(whole.messages)) if is_left_out else whole


def with_list(record: Fields, key: str) -> Fields:
    """The record with the list under `key` in place of its rivals, as a pair's `chosen` is.

    A list that starts with an answer goes on from the record's question, as in trl's pairs.
    """
    listed = read_messages(record[key], key)
    rivals = {key, *(name for meaning in _RIVALS for name in SPELLINGS[meaning])}
    rest = {name: value for name, value in record.items() if name not in rivals}
    asked = spelled(record, "question") or spelled(record, "messages")
    if asked.keys() - {key} and listed and listed[0]["role"] == "assistant":
        return rest | spelled(record, "input") | asked | {"completion": decoded(record[key])}
    return rest | {"messages": record[key]}


def prompt_in(record: Fields) -> str | Conversation | None:
    """What the record asks. Only a `prompt` with nothing of a chat beside it is plain text."""
    record = restored(record)
    require(record.get("tool_choice") in (None, "", "auto"), 'tool_choice can only be "auto"')
    refuse(record, "constraint")
    prompt = record.get("prompt")
    messages = _listed_in(record, training=False)
    if messages and prompt:
        messages = _up_to(prompt, messages)
    turns = decoded(single(record, "turns")[1])
    if not (messages or prompt) and isinstance(turns, list):
        first, *later = (as_text(each, "turns") for each in turns or [None])
        messages = [_turn("user", first, "turns")]
        _require_repeated(record, messages, "turns")
        return replace(_completed(record, messages, training=False), later=tuple(later))
    if not (asked := messages or _asked_in(record)):
        return None
    whole = _completed(record, asked, training=False)
    is_alone = whole == Conversation(asked[-1:]) and (prompt or not messages)
    if is_alone and isinstance(prompt, str) and _question_key(record) == "prompt":
        return asked[0]["content"]
    if asked[-1]["role"] == "assistant":
        notice_once("note: a conversation ends with an answer, so the model adds a second one")
    return whole


def _up_to(prompt: Any, messages: list[Fields]) -> list[Fields]:
    """Datasets such as UltraChat keep a prompt beside the whole conversation that it began."""
    last = read_messages(prompt, "prompt")[-1]["content"] if is_chat(prompt) else str(prompt)
    for number, message in enumerate(messages, 1):
        if message["role"] == "user" and message["content"].strip() == last.strip():
            return messages[:number]
    raise UserError("has both a prompt and a list of messages, which differ; keep one")


def _refuse_bad_answer(record: Fields) -> None:
    """A label of 0 is usually a class's number. It means false only in trl's own shape."""
    label = str(record.get("label")).strip().lower()
    false = ("false", "0", "0.0") if "completion" in spelled(record, "answer") else ("false",)
    require(
        label not in false,
        "its label is false, which marks a bad answer in KTO's data; remove such records, "
        "or rename the field if it means something else",
    )


def _listed_in(record: Fields, training: bool) -> list[Fields]:
    """The record's list of messages, if it has one."""
    lists = spelled(record, "messages")
    if is_chat(turns := decoded(record.get("turns"))):
        lists["turns"] = turns
    found = {key: read_messages(value, key, training) for key, value in lists.items()}
    key, messages = next(iter(found.items()), ("", []))
    for other in found:
        require(found[other] == messages, f"has both {key} and {other}; keep one")
    if messages:
        _require_repeated(record, messages, key)
    return messages


def _require_repeated(record: Fields, messages: list[Fields], read: str) -> None:
    """Many datasets keep a question both alone and inside a longer text. Only then can one go.

    Beside a list of messages, a prompt or an instruction, any other question is only a column.
    """
    shown = "\n\n".join(each["content"] for each in messages)
    asked = [each["content"] for each in messages if each["role"] == "user"]
    paragraphs = "\n\n".join(asked).split("\n\n")
    is_whole = any(paragraphs) and read not in set(SPELLINGS["question"]).difference(_WRITTEN)
    for key, value in (spelled(record, "question") | spelled(record, "input")).items():
        texts = [m["content"] for m in read_messages(value, key)] if is_chat(value) else [value]
        for text in map(str, texts):
            is_longer = any(paragraphs) and all(each.strip() in text for each in paragraphs)
            if not (is_longer or text.strip() in shown):
                is_column = is_whole and key not in _WRITTEN
                require(is_column, f"has both {read} and {key}, which differ; keep one")
                notice_once(f"note: a record's {read!r} is read, and not its {key!r}")


def _question_key(record: Fields, answer_key: str | None = None) -> str | None:
    """The name of the field that holds the question."""
    asked = spelled(record, "question")
    if answer_key == "output" and "instruction" in asked:  # its prompt would hold the answer too
        return "instruction"
    inputs = [key for key in spelled(record, "input") if key == "input"]
    empty = [key for key in SPELLINGS["question"] if record.get(key) == ""]
    return next(iter([*asked, *inputs, *empty]), None)


def _asked_in(record: Fields, answer_key: str | None = None) -> list[Fields]:
    """The question, followed by its input, or the messages that stand in its place."""
    key = _question_key(record, answer_key)
    if key is None:
        return []
    if isinstance(record[key], list):
        messages = read_messages(record[key], key)
        _require_repeated(record, messages, key)
        return messages
    question = as_text(record[key], key)
    texts = [question] if question else []
    for name, value in spelled(record, "input").items():
        if key == "prompt" and name != "input":
            continue
        if key == "instruction" or as_text(value, name) not in question:
            texts.append(as_text(value, name))
    require(texts or key == "prompt", f"{key} holds no text; give it some")
    if key not in _WRITTEN:
        refuse(record, "choices")
    messages = [_turn("user", "\n\n".join(texts), key)]
    _require_repeated(record, messages, key)
    return messages


def _answer_key(record: Fields) -> str | None:
    answers = spelled(record, "answer")
    empty = [key for key in SPELLINGS["answer"] if key in record and spelled(record, "question")]
    is_alpaca = "output" in answers and "instruction" in spelled(record, "question")
    keys = [*answers, *sorted(empty, key=lambda key: record[key] is None)]
    key = "output" if is_alpaca else next(iter(keys), None)
    if others := [other for other in answers if answers[other] != record[str(key)]]:
        notice_once(f"note: a record's {key!r} is read as its answer, and not its {others[0]!r}")
    return key


def _answer_in(record: Fields, key: str) -> list[Fields]:
    if isinstance(record[key], list | dict):
        return read_messages(record[key], key, training=True)
    text = str(record[key]) if type(record[key]) in (int, float) else record[key]
    answer = _turn("assistant", text, key) | spelled(record, "thought")
    messages = read_messages([answer | spelled(record, "calls")], key)
    is_missing = messages == [_turn("assistant", "", key)]  # as in a cell that was left empty
    return _unscored(messages) if is_missing else messages


def _completed(record: Fields, messages: list[Fields], training: bool) -> Conversation:
    """The messages, with the record's history, system message, tools and variables."""
    refuse(record, "media", "documents")
    has_system = messages[0]["role"] == "system"
    key, history = single(record, "history")
    earlier = read_messages(history or [], key, training)
    messages = messages[:has_system] + earlier + messages[has_system:]

    key, system = single(record, "system")
    own = [each["content"] for each in messages if each["role"] == "system"]
    if system is not None and not own:
        messages.insert(0, _turn("system", system, key))
    elif system is not None:
        is_same = as_text(system, key).strip() in own[0]
        require(is_same, f"has both {key} and another system message; keep one")

    key, stored = single(record, "tools")
    tools = read_tools(stored or [], key)
    restore_integers([call for each in messages for call in each.get("tool_calls", ())], tools)

    key, stored = single(record, "variables")
    variables = read_variables(spelled(record, "variable"), key) | read_variables(stored or {}, key)
    return Conversation(messages, tools or None, variables)


def _unscored(messages: list[Fields]) -> list[Fields]:
    return [each | {"weight": 0} if each["role"] == "assistant" else each for each in messages]


def _turn(role: str, content: Any, name: str) -> Fields:
    return {"role": role, "content": as_text(content, name)}
