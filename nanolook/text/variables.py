"""A chat template's own variables, such as enable_thinking, as a user gives them."""

from typing import Any

from nanolook.errors import require
from nanolook.storage.typed import typed
from nanolook.text.spellings import Fields, as_object

RESERVED = {"messages", "tools", "add_generation_prompt"}  # every template is given these


def read_variables(value: Any, name: str) -> Fields:
    """A null leaves a variable unset."""
    given = as_object(value, name)
    for key in given:
        require(str(key).isidentifier(), f"{name} has {key!r}; write {{name: value}}, with a space")
        require(key not in RESERVED, f"{name} cannot set {key}; remove it")
    variables = {key: each for key, each in given.items() if each is not None}
    if "enable_thinking" in variables:  # a template would take the text "false" as true
        variables["enable_thinking"] = typed(variables["enable_thinking"], bool, "enable_thinking")
    return variables
