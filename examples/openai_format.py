"""OpenAI's requests and replies as JSON, for serve.py. It knows nothing of HTTP or of threads."""

import secrets
import time
from collections.abc import Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Completion, Event, Sampling, Token
from nanolook.errors import UserError, require
from nanolook.text.chat import ChatTemplate
from nanolook.text.messages import read_messages
from nanolook.text.stream import spell_token
from nanolook.text.variables import read_variables

Json = dict[str, Any]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Count = Annotated[int, Field(ge=0)]
Item = TypeVar("Item")
# An error for each of a million items would take seconds.
Many = Annotated[list[Item], Field(fail_fast=True)]
TopCount = Annotated[int, Field(ge=0, le=20)]
# Parameters that are not implemented, with the value at which they ask for nothing.
NEUTRAL: Json = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "best_of": 1,
    "echo": False,
    "store": False,
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
}
# For a parameter with several forms, pydantic's own message names only the first.
FORMS = {
    "prompt": "give a text, a list of token ids, or a list of either",
    "stop": "give a string of 1 to 256 characters, or a list of up to 16 such strings",
}
LABELS = ("model", "user", "metadata")  # they cannot change an answer
SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "stop"}
FINISH_REASONS = {"eos": "stop", "stop": "stop", "length": "length", "context": "length"}


class BadParameter(UserError):
    def __init__(self, param: str, why: str) -> None:
        super().__init__(f"{param}: {why}")
        self.param = param


def error_body(status: int, error: object) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    param = getattr(error, "param", None)
    return {"error": {"message": str(error), "type": kind, "param": param, "code": None}}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class StreamOptions(Strict):
    include_usage: bool = False


class Asked(Strict):
    """What both endpoints take. The defaults are OpenAI's."""

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None  # its newer name
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: Count = 0
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    seed: int = Field(default_factory=lambda: secrets.randbits(63))
    n: int = Field(1, ge=1)
    stop: Stop | Annotated[Many[Stop], Field(max_length=16)] = Field(default_factory=list)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_idle(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {key: value for key, value in given.items() if value is not None}
        idle = [key for key in NEUTRAL if given.get(key) == NEUTRAL[key]]
        return {key: given[key] for key in given.keys() - {*idle, *LABELS}}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
        require(first["loc"], f"the body must be a JSON object ({first['msg']})")
        name = str(first["loc"][0])
        is_unknown = first["type"] == "extra_forbidden"
        raise BadParameter(name, "not implemented" if is_unknown else FORMS.get(name, first["msg"]))


class AskedText(Asked):
    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    max_tokens: Count | None = 16
    logprobs: TopCount | None = None

    @property
    def prompts(self) -> list[Any]:
        is_many = isinstance(self.prompt, list) and any(type(x) is not int for x in self.prompt)
        return list(self.prompt) if is_many else [self.prompt]

    @property
    def count(self) -> int:
        return self.n * len(self.prompts)


class AskedChat(Asked):
    messages: Many[Json] = Field(min_length=1, max_length=1024)
    chat_template_kwargs: Json = Field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: TopCount = 0


class Served:
    """The model, as the replies need it."""

    def __init__(self, decoder: Decoder, name: str, max_length: int) -> None:
        if decoder.tokenizer is None:
            raise UserError("a server needs a tokenizer, and the checkpoint has none")
        self.decoder = decoder
        self.name = name
        self.max_length = max_length
        self.template = ChatTemplate(decoder.tokenizer)
        self.chat_eos = self.template.ending(decoder.eos)
        self.spelling = cache(partial(spell_token, decoder.tokenizer))


class Reply:
    """Turns a request into `texts` to generate, one for each choice, and their events into JSON."""

    kind: str
    chunk_kind: str

    def __init__(
        self,
        served: Served,
        asked: Asked,
        prompts: list[Any],
        eos: Sequence[int],
        logprobs: int | None,
    ) -> None:
        self.served = served
        self.asked = asked
        self.head = {"id": secrets.token_hex(12), "created": int(time.time()), "model": served.name}
        self.wants_logprobs = logprobs is not None
        self.texts: list[tuple[list[int], Sampling]] = []
        own = asked.model_dump(include=SAMPLING)
        own["eos"] = () if asked.ignore_eos else eos
        for ids in map(served.decoder.encode, prompts):
            room = served.max_length - len(ids)
            require(room > 0, f"the prompt has {len(ids)} tokens; the limit is {served.max_length}")
            limits = (asked.max_completion_tokens, asked.max_tokens, room)
            most = min(room, next(each for each in limits if each is not None))
            for sample in range(asked.n):
                self.texts.append((ids, Sampling(most, **own, logprobs=logprobs, sample=sample)))
        self.tokens: list[list[Token]] = [[] for _ in self.texts]
        self.lengths = [0] * len(self.texts)  # of the text that each choice's chunks have held
        self.done: dict[int, Completion] = {}
        self.closed: set[int] = set()  # the choices that have had their last chunk

    @property
    def is_finished(self) -> bool:
        return len(self.done) == len(self.texts)

    def add(self, choice: int, event: Event) -> None:
        if isinstance(event, Token):
            self.tokens[choice].append(event)
        else:
            self.done[choice] = event

    def whole(self) -> Json:
        choices = [self._choice(i, tokens, "message") for i, tokens in enumerate(self.tokens)]
        return self.head | {"object": self.kind, "choices": choices, "usage": self._usage()}

    def first_chunks(self) -> list[Json]:
        return []

    def chunks(self) -> list[Json]:
        """For a stream: what has been added since the last call."""
        head = self.head | {"object": self.chunk_kind}
        chunks = []
        for i, tokens in enumerate(self.tokens):
            if tokens or (i in self.done and i not in self.closed):
                chunks.append(head | {"choices": [self._choice(i, tokens, "delta")]})
                self.lengths[i] += sum(len(token.text) for token in tokens)
                tokens.clear()
        self.closed.update(self.done)
        if self.is_finished and self.asked.stream_options.include_usage:
            chunks.append(head | {"choices": [], "usage": self._usage()})
        return chunks

    def _choice(self, i: int, tokens: list[Token], key: str) -> Json:
        finish = FINISH_REASONS[str(self.done[i].finish)] if i in self.done else None
        logprobs = self._logprobs(i, tokens) if self.wants_logprobs else None
        content = self._content("".join(token.text for token in tokens), key)
        return {"index": i, **content, "logprobs": logprobs, "finish_reason": finish}

    def _usage(self) -> Json:
        firsts = range(0, len(self.texts), self.asked.n)  # a prompt counts once
        prompt = sum(len(self.texts[i][0]) for i in firsts)
        new = sum(len(done.ids) for done in self.done.values())
        cached = sum(self.done[i].cached_tokens for i in firsts)
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}

    def _content(self, text: str, key: str) -> Json:
        raise NotImplementedError

    def _logprobs(self, i: int, tokens: list[Token]) -> Json:
        raise NotImplementedError


class TextReply(Reply):
    kind = chunk_kind = "text_completion"

    def __init__(self, served: Served, asked: AskedText) -> None:
        super().__init__(served, asked, asked.prompts, served.decoder.eos, asked.logprobs)

    def _content(self, text: str, key: str) -> Json:
        return {"text": text}

    def _logprobs(self, i: int, tokens: list[Token]) -> Json:
        spelling = self.served.spelling
        offsets = accumulate((len(token.text) for token in tokens), initial=self.lengths[i])
        tops = []
        for token in tokens:
            top: dict[str, float] = {}
            for other, logprob in token.top_logprobs:  # parts of characters all spell alike
                top.setdefault(spelling(other), logprob)
            tops.append(top)
        return {
            "tokens": [spelling(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": tops,
            "text_offset": list(offsets)[:-1],
        }


class ChatReply(Reply):
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, served: Served, asked: AskedChat) -> None:
        if asked.top_logprobs and not asked.logprobs:
            raise BadParameter("top_logprobs", "it needs logprobs to be true")
        messages = read_messages(asked.messages, "messages")
        variables = read_variables(asked.chat_template_kwargs, "chat_template_kwargs")
        served.template.require_read(variables)
        prompt = served.template.encode(messages, None, variables)
        logprobs = asked.top_logprobs if asked.logprobs else None
        super().__init__(served, asked, [prompt], served.chat_eos, logprobs)

    def first_chunks(self) -> list[Json]:
        empty = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        choices = ({"index": i, **empty} for i in range(len(self.texts)))
        return [self.head | {"object": self.chunk_kind, "choices": [each]} for each in choices]

    def _content(self, text: str, key: str) -> Json:
        role = {"role": "assistant"} if key == "message" else {}  # clients join what deltas repeat
        return {key: role | {"content": text}}

    def _logprobs(self, i: int, tokens: list[Token]) -> Json:
        content = []
        for token in tokens:
            top = [self._entry(*pair) for pair in token.top_logprobs]
            content.append(self._entry(token.id, token.logprob) | {"top_logprobs": top})
        return {"content": content}

    def _entry(self, token: int, logprob: float | None) -> Json:
        text = self.served.spelling(token)
        is_whole = "\ufffd" not in text
        return {"token": text, "logprob": logprob, "bytes": [*text.encode()] if is_whole else None}
