"""Runs a chat template, and keeps track of which special tokens the template itself wrote.

The messages reach the template unchanged. It is the template's own strings that are marked: each
special token in them gets CONTROL before it. No text can hold that mark, so however the template
cuts and joins the messages, nothing in them becomes a special token.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nanolook.errors import UserError, first_line
from nanolook.text import declared
from nanolook.text.base import CONTROL, Tokenizer, any_of

Message = dict[str, Any]  # role and content, and whatever else a template reads
Tools = list[Any] | None
_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "function"}
_BEGUN = "\ud801"  # like CONTROL, before a token that the template assembles: '<|' + role + '|>'
_GAP = r"$|(?=\{\w*\}|%s)"  # where a string ends, or has a value filled in
_WORD = re.compile(r"[a-z][a-z']*")


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


class _GenerationTag(Extension):
    """transformers marks answers with this tag. We find them without it, so it does nothing."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def new_sandbox() -> ImmutableSandboxedEnvironment:
    """A checkpoint's template is untrusted. It is given what transformers gives it."""
    extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=extensions
    )
    sandbox.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    return sandbox


def token_variables(tokenizer: Tokenizer) -> dict[str, str]:
    """`bos_token`, `eos_token` and the other tokens that a template knows by name."""
    named = {k: token.content for k, token in declared.named_tokens(tokenizer.settings).items()}
    named |= {f"{role}_token": tokenizer.spelling(role) for role in ("bos", "eos", "unk", "pad")}
    return {key: text for key, text in named.items() if text or key in ("bos_token", "eos_token")}


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template can raise anything
        cause = first_line(error).replace(CONTROL, "").replace(_BEGUN, "")
        raise UserError(f"the chat template failed ({cause}); fix it or the chat") from None


def _strings(parent: nodes.Node) -> Iterator[tuple[nodes.Node, str, bool]]:
    """Each string's node, the field that holds it, and whether it is only looked for in a text."""
    is_test = isinstance(parent, nodes.Compare | nodes.Operand | nodes.Call | nodes.Test)
    for node in parent.iter_child_nodes():
        if isinstance(node, nodes.TemplateData):
            yield node, "data", False
        elif isinstance(node, nodes.Const) and isinstance(node.value, str):
            is_argument = isinstance(parent, nodes.Filter) and node is not parent.node
            yield node, "value", is_test or is_argument
        else:
            yield from _strings(node)


class Template:
    def __init__(
        self, source: str, tokenizer: Tokenizer, sandbox: ImmutableSandboxedEnvironment
    ) -> None:
        self.source = source
        self.tokenizer = tokenizer
        with _reporting():
            tree = sandbox.parse(source)
        self.reads = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
        strings = list(_strings(tree))
        assembled = self._assembled([getattr(node, field) for node, field, _ in strings])
        starts = {token[:end] for token in assembled for end in range(1, len(token))}
        begun = re.compile(f"(?<!{CONTROL})(?:{any_of(starts)})(?:{_GAP})")
        for node, field, is_test in strings:
            text = self.marked(getattr(node, field))
            setattr(node, field, text if is_test else begun.sub(rf"{_BEGUN}\g<0>", text))
        self._finished = re.compile(f"{_BEGUN}(?={any_of(assembled)})")
        self._tokens = {key: self.marked(text) for key, text in token_variables(tokenizer).items()}
        with _reporting():
            self._compiled = sandbox.from_string(tree)

    def _assembled(self, strings: list[str]) -> list[str]:
        """The special tokens that the template could assemble from a role or from its own words.

        Others it could only make by accident, as '<' + name + '>' does of an argument called s.
        """
        text = self.tokenizer.special_pattern.sub(" ", " ".join(strings))
        words = _ROLES.union(_WORD.findall(text.lower()))
        special = self.tokenizer.special
        return [token for token in special if words.issuperset(_WORD.findall(token.lower())[:1])]

    def marked(self, text: str) -> str:
        """The text as the template's own, so that its special tokens are tokens."""
        return self.tokenizer.special_pattern.sub(rf"{CONTROL}\g<0>", text)

    def render(
        self, messages: list[Message], as_prompt: bool, tools: Tools, variables: dict[str, Any]
    ) -> str:
        """The text, with CONTROL before each of the template's own special tokens."""
        given = {"messages": messages, "add_generation_prompt": as_prompt, "tools": tools}
        with _reporting():
            text = self._compiled.render({"documents": None} | variables | self._tokens | given)
        return self._finished.sub(CONTROL, text).replace(_BEGUN, "")
