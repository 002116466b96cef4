"""Decodes one answer from a real checkpoint three ways, and shows that the text is the same."""

import sys

from nanolook.checkpoint import load_model
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.tuning import tune
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter
from nanolook.errors import UserError
from nanolook.lookahead import Lookahead
from nanolook.storage.hub import find_folder
from nanolook.text.chat import ChatTemplate
from nanolook.text.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    try:
        folder = find_folder(MODEL)
    except UserError as error:
        print(f"Skipped the comparison on a real checkpoint: {error}")
        return
    model = tune(load_model(folder))
    tokenizer = load_tokenizer(folder)
    assert tokenizer
    prompt = ChatTemplate(tokenizer).ask("Write a Python function that reverses a linked list.")
    texts = set()
    for drafter in (Drafter(), Lookahead(W=5, N=4, G=5), Adaptive()):
        (done,) = Decoder(model, tokenizer, drafter).generate([prompt], Sampling(96))
        print(f"--- {drafter.name}: {len(done.ids)} tokens in {done.steps} steps\n{done.text}")
        texts.add(done.text)
    if len(texts) > 1:
        sys.exit("--- The texts differ.")
    print("--- The text is the same in every mode.")


if __name__ == "__main__":
    main()
