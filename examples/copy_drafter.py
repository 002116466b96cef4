"""A new drafter, touching no other file: python -m examples.copy_drafter CKPT PROMPT

generate.py and `bench.py decode` take it as `--drafter examples.copy_drafter:CopyDrafter`.
"""

import sys

from nanolook.checkpoint import load_model
from nanolook.decoding.decode import Decoder
from nanolook.decoding.tuning import tune
from nanolook.drafters.draft import Drafter, Tree
from nanolook.storage.hub import find_folder
from nanolook.text.tokenizer import load_tokenizer


class CopyDrafter(Drafter):
    """Guesses that the text goes on as it did the last two times that this token came up."""

    name = "copy"
    max_rows = 1 + 2 * 4

    def propose(self, text: list[int], max_depth: int) -> Tree:
        tree = Tree(text[-1], max_depth)
        places = [i for i, token in enumerate(text[:-1]) if token == text[-1]]
        for place in places[-2:]:
            tree.guess(text[place + 1 : place + 5])
        return tree


if __name__ == "__main__":
    folder = find_folder(sys.argv[1])
    decoder = Decoder(tune(load_model(folder)), load_tokenizer(folder), CopyDrafter())
    for token in decoder.stream(sys.argv[2]):
        print(f"[{token.text}]" if token.guessed else token.text, end="", flush=True)
    print()
