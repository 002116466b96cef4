"""Chat templates. A checkpoint's template is untrusted, so it runs in Jinja's sandbox."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from nanolook.errors import UserError, first_line, notice
from nanolook.storage.files import read_text
from nanolook.text.long_text import encode_whole
from nanolook.text.tokenizer import Tokenizer

Message = dict[str, str]  # role and content
PLAIN = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}\n"
    "{% endfor %}Assistant:"
)


def refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _stored_template(tokenizer: Tokenizer) -> str | None:
    file = tokenizer.folder / "chat_template.jinja"
    source = read_text(file) if file.exists() else tokenizer.settings.get("chat_template")
    if isinstance(source, list):
        return {each["name"]: each["template"] for each in source}.get("default")
    return source


def has_template(tokenizer: Tokenizer) -> bool:
    return bool(_stored_template(tokenizer))


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, system: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.opening = [] if system is None else [{"role": "system", "content": system}]
        source = _stored_template(tokenizer)
        if not source:
            notice("note: the checkpoint has no chat template; using 'User: ... Assistant:'")
        self.source: str = source or PLAIN
        self.sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self.sandbox.filters["tojson"] = lambda x, **how: json.dumps(x, ensure_ascii=False, **how)
        self.sandbox.globals["raise_exception"] = refuse
        self.sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """The conversation, up to where the assistant speaks next."""
        tokenizer = self.tokenizer
        marks = {f"{role}_token": tokenizer.spelling(role) for role in ("bos", "eos", "unk", "pad")}
        try:
            text = self.sandbox.from_string(self.source).render(
                messages=[*self.opening, *messages], add_generation_prompt=True, tools=None, **marks
            )
        except Exception as error:  # a template can raise anything
            cause = first_line(error)
            raise UserError(f"the chat template failed ({cause}); mend it or drop --chat") from None
        # A checkpoint's own template writes BOS where it wants one.
        if self.source is PLAIN:
            return tokenizer.encode(text)
        return encode_whole(tokenizer.encode_marked, text)

    def ask(self, text: str) -> list[int]:
        return self.encode([{"role": "user", "content": text}])
