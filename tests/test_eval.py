import json
import math
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import LAYOUTS, naive_logits, tiny_model
from internals import block_scores

from nanolook import eval as evaluate
from nanolook.checkpoint import load_model
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.errors import UserError
from nanolook.text.tokenizer import load_tokenizer

ROWS = [
    {
        "q": "The capital of France is",
        "options": ["Paris", "a kind of cheese"],
        "gold": 0,
        "a": " Paris",
    },
    {"q": "One, two, three,", "options": ["nine", "four"], "gold": 1, "a": " four"},
    {
        "q": "Café au lait is made with coffee and, as its name says, with a good deal of warm",
        "options": ["sand", "milk"],
        "gold": 1,
        "a": " sand",
    },
]
TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "options",
        "doc_to_target": "gold",
    },
    "likely": {"output_type": "loglikelihood", "doc_to_target": "a"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "q"},
    "until": {
        "output_type": "generate_until",
        "doc_to_target": "a",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 5, "do_sample": False},
    },
}


def scores(capsys, *args):
    evaluate.main([*map(str, args), "--json"])
    return json.loads(capsys.readouterr().out)


def test_perplexity_equals_transformers(trained, corpus, capsys):
    found = scores(capsys, "--ckpt", trained, "--text", corpus, "--block", 32, "--max-blocks", 5)
    ids = torch.tensor(load_tokenizer(trained).encode_plain(corpus.read_text())[:160]).view(5, 32)
    loss = transformers.AutoModelForCausalLM.from_pretrained(trained)(ids, labels=ids).loss
    assert found["tokens"] == 5 * 31
    assert found["perplexity"] == pytest.approx(math.exp(loss.item()), rel=1e-5)


def test_streaming_perplexity_follows_the_definition(trained, corpus, capsys, tmp_path):
    flags = "--block 20 --max-blocks 3 --window 6 --sink 2 --documents".split()
    found = scores(
        capsys, "--ckpt", trained, "--text", corpus, *flags, "--plot", tmp_path / "a.png"
    )
    ids = load_tokenizer(trained).encode(corpus.read_text())[:60]
    loss = F.cross_entropy(naive_logits(load_model(trained), ids[:-1], 2, 6), torch.tensor(ids[1:]))
    assert found["perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    assert len(found["blocks"]) == 3 and (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("sequential", [False, True])
def test_a_cyclic_layout_is_scored_as_it_decodes_however_it_was_trained(sequential):
    model = tiny_model(forward_passes=0, **LAYOUTS["lckv"])
    blocks = [[*range(12)] * 2, [3, 1], [5] * 15]
    for block, (losses, _) in zip(blocks, block_scores(model, blocks, 2, sequential), strict=True):
        wanted = F.cross_entropy(
            naive_logits(model, block[:-1]), torch.tensor(block[1:]), reduction="none"
        )
        torch.testing.assert_close(losses, wanted, atol=1e-4, rtol=0)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("chat", [False, True])
def test_task_scores_equal_the_harnesss_own_back_end(chat, smol, tmp_path, capsys, monkeypatch):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    # Its own thousands of tasks are slow to list, and none is used.
    only_ours = partial(TaskManager, include_defaults=False)
    monkeypatch.setattr("nanolook.measuring.harness.TaskManager", only_ours)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    data = {
        "data_files": {"test": str(tmp_path / "rows.jsonl")},
        "cache_dir": str(tmp_path / "cache"),
    }
    common = {
        "dataset_path": "json",
        "dataset_kwargs": data,
        "test_split": "test",
        "doc_to_text": "q",
    }
    tasks = TASKS | {"begun": TASKS["likely"] | {"gen_prefix": "I say:"}} if chat else TASKS
    block = 48 if chat else 16
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task | {"task": name}))
    flags = (
        "--tasks",
        ",".join(tasks),
        "--include-path",
        tmp_path,
        "--block",
        block,
        *["--chat"] * chat,
    )
    found = scores(capsys, "--ckpt", smol, "--dtype", "float32", *flags)
    settings = {"pretrained": str(smol), "dtype": "float32", "max_length": block}
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
    wanted = simple_evaluate(
        "hf",
        settings,
        list(tasks),
        device="cpu",
        task_manager=manager,
        bootstrap_iters=0,
        apply_chat_template=chat,
    )
    for name in tasks:
        figures = {
            k: v
            for k, v in wanted["results"][name].items()
            if re.fullmatch(r"\w+(?<!stderr),none", k)
        }
        assert figures and {key: found[name][key] for key in figures} == pytest.approx(
            figures, rel=1e-4
        )
    assert chat or 0 < found["until"]["exact_match,none"] < 1


def test_max_blocks_reads_no_more_than_it_scores(trained, corpus, tmp_path, capsys):
    (tmp_path / "a.txt").write_bytes(corpus.read_bytes() * 9 + b"not UTF-8: \xff")
    flags = "--ckpt", trained, "--block", 32, "--max-blocks", 1, "--text"
    assert scores(capsys, *flags, tmp_path / "a.txt") == scores(capsys, *flags, corpus)


@pytest.mark.parametrize(
    "given, tokens",
    [
        ({"max_tokens": 3}, 3),
        ({"max_completion_tokens": 4, "temperature": 0}, 4),
        ({"max_new_tokens": 5, "max_tokens": 9, "top_k": None, "num_beams": 1}, 5),
        ({"max_length": 6}, 6 - 2),
        ({"typical_p": 0.1}, None),
        ({"min_p": 1.0, "temperature": 2.0, "max_tokens": 4}, 4),
        ({"num_beams": 2}, None),
    ],
)
def test_a_tasks_generation_settings_are_followed_or_refused(trained, given, tokens):
    from nanolook.measuring.harness import HarnessModel

    decoder = Decoder(load_model(trained), load_tokenizer(trained))
    ask = partial(HarnessModel(decoder, ()).generate_until, [SimpleNamespace(args=("a", given))])
    if tokens is None:
        with pytest.raises(UserError, match=next(iter(given))):
            ask()
    else:
        assert ask() == [decoder.generate(["a"], Sampling(tokens, eos=()))[0].text]


def test_a_chat_with_no_template_is_scored_on_the_ids_that_training_would_see(trained):
    from nanolook.measuring.harness import HarnessChatModel

    model = HarnessChatModel(Decoder(load_model(trained), load_tokenizer(trained)), ())
    turns = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "the text"}]
    (sample,) = model.template.samples(turns)
    begun = model.apply_chat_template([turns[0], turns[1] | {"content": "the"}], False)
    for pair in ((model.apply_chat_template(turns[:1]), "the text"), (begun, " text")):
        context, answer = model._encode_pair(*pair)
        assert context + answer == sample.ids[:-1]
