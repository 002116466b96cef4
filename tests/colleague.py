"""Someone who has only transformers opens each checkpoint, and saves what it gave beside it."""

import builtins
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

sys.modules["nanolook"] = None  # importing it now fails
asked = []
builtins.input = asked.append
plain, *folders = map(Path, sys.argv[1:])
torch.set_grad_enabled(False)

for folder in folders:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert not asked
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    ids = torch.tensor([tokenizer("def wrap(text, width=70, **kwargs):\n").input_ids])
    greedy = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    done = model.generate(ids, return_dict_in_generate=True, **greedy)
    cache = done.get("cache") or done["past_key_values"]
    padded = torch.cat([ids, torch.nn.functional.pad(ids[:, :5], (ids.shape[1] - 5, 0))])
    mask = torch.ones_like(padded)
    mask[1, :-5] = 0
    first = model(ids[:, :7], use_cache=True)
    beams = [model.generate(ids, num_beams=2, use_cache=use, **greedy) for use in (True, False)]
    assert torch.equal(*beams)
    results = {
        "ids": ids,
        "logits": model(ids, use_cache=False).logits,
        "later": model(ids[:, 7:], cache=first.cache).logits,
        "packed": model(
            ids[:, [0, 1, *range(9)]], position_ids=torch.tensor([[0, 1, *range(9)]])
        ).logits,
        "loss": model(ids, labels=ids).loss,
        "states": len(model(ids, output_hidden_states=True).hidden_states),
        "greedy": done.sequences[0, -12:].tolist(),
        "batch": model.generate(padded, attention_mask=mask, **greedy)[:, -12:].tolist(),
        "held": [layer.keys.shape[2] for layer in cache.layers if layer.get_seq_length()],
    }
    torch.save(results, folder / "results.pt")
    model.save_pretrained(folder / "again")
    for unflagged in (folder, folder / "again"):
        with pytest.raises(KeyError, match="trust_remote_code=True"):
            AutoModelForCausalLM.from_pretrained(unflagged)
    again = AutoModelForCausalLM.from_pretrained(folder / "again", trust_remote_code=True)
    assert torch.equal(again(ids).logits, results["logits"])

assert type(AutoModelForCausalLM.from_pretrained(plain)) is LlamaForCausalLM
