"""convert.py --fit and --samples."""

import json
import re
import shutil
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import contents, edit, json_lines, tiny_model, train_args
from safetensors.torch import load_file

from nanolook import convert, model, train
from nanolook.checkpoint import load_model, read_config, save_checkpoint
from nanolook.conversion import pipeline, samples
from nanolook.conversion.choose import sensitivities
from nanolook.conversion.layers import Layers
from nanolook.conversion.text import own_text
from nanolook.storage.hub import find_folder
from nanolook.text.chat import ChatTemplate
from nanolook.text.tokenizer import load_tokenizer
from nanolook.training.encoding import file_tokens

CPU = torch.device("cpu")
TEMPLATE = "{% for m in messages %}<s>Q{{ m.content }}</s>{% endfor %}<s>A"


@pytest.fixture(autouse=True)
def original(tmp_path, monkeypatch, trained):
    """Six layers, of which 2 and 4 make little use of attention."""
    monkeypatch.chdir(tmp_path)
    made = tiny_model(vocab_size=400, num_hidden_layers=6, max_position_embeddings=64)
    for index in (2, 4):
        made.model.layers[index].self_attn.o_proj.weight.data /= 4
    save_checkpoint(Path("original"), made.config, made.state_dict(), load_tokenizer(trained))
    return made


def converted(out, flags, tokens=1024):
    size = f"--tokens {tokens}" if "--fit" in flags else ""
    convert.main(f"--ckpt original --out {out} {size} {flags}".split())
    return load_model(out)


@torch.no_grad()
def kl(original, new, ids):
    theirs, ours = (each(ids).log_softmax(-1) for each in (original, new))
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


@pytest.fixture
def texts(monkeypatch):
    """What each fit was given."""
    seen, real = [], pipeline.fit
    monkeypatch.setattr(pipeline, "fit", lambda *args: seen.append(args[2]) or real(*args))
    return seen


def test_the_layers_that_matter_least_become_readers(original, texts, capsys):
    new = converted("new", "--producers 4 --fit")
    assert str(new.config.layout) == "0_1_1_3_3_5"
    printed = capsys.readouterr()
    assert "cache saved 33%" in printed.out and "fitting" in printed.err
    (text,) = texts
    held = torch.cat(text.held_out)
    assert not any(torch.equal(one, other) for one in text.sequences for other in text.held_out)
    said = float(re.search(r"KL ([\d.]+)", printed.out)[1])
    assert said == pytest.approx(kl(original, new, held), abs=1e-3)


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    "layout, fraction",
    [
        ("lasagna-bottom-3", 0.85),
        ("0_0_1_2_4_2 --sharing index", 0.85),
        # Little can make up for tokens that a layer no longer sees.
        ("0s_1s_2_2s_4s_4 --sharing index --sliding-window 3", 1),
        ("0_0_0_0_0_0 --sharing lckv", 1),
    ],
)
def test_a_fit_beats_copying_and_averaging(original, layout, fraction):
    ids = torch.randint(400, (8, 64))
    ways = {"fit": "--fit", "copy": "--kv copy", "average": ""}
    models = {n: converted(n, f"--layer-types {layout} {way}", 4096) for n, way in ways.items()}
    kls = {name: kl(original, each, ids) for name, each in models.items()}
    assert kls["fit"] < fraction * min(kls["copy"], kls["average"]), kls
    fitted, copied = (models[name].state_dict() for name in ("fit", "copy"))
    changed = {
        name.split(".")[-2] for name in fitted if not torch.equal(fitted[name], copied[name])
    }
    assert changed == {"q_proj", "o_proj"}


def test_a_copy_of_the_layer_below_shares_at_no_cost(original, trained):
    """Layer 0 adds nothing, so layer 1 meets the same stream. It has the same K/V up to order."""
    below, above = (layer.self_attn for layer in original.model.layers[:2])
    with torch.no_grad():
        below.o_proj.weight.zero_()
        original.model.layers[0].mlp.down_proj.weight.zero_()
        for name in ("q_proj", "k_proj", "v_proj"):
            weight = getattr(below, name).weight
            getattr(above, name).weight.copy_(weight.roll(len(weight) // 2, 0))
    save_checkpoint(Path("original"), original.config, original.state_dict())
    layout = "--layer-types 0_0_2_3_4_5 --sharing index"
    ids = torch.randint(400, (8, 64))
    copied = kl(original, converted("copy", f"{layout} --kv copy"), ids)
    assert kl(original, converted("fit", f"{layout} --fit", 4096), ids) < copied / 100


def test_a_seed_repeats_and_the_original_is_untouched():
    before = contents("original")
    for name, seed in {"a": 1, "b": 1, "c": 2}.items():
        converted(name, f"--producers 3 --fit --seed {seed}")
    a, b, c = (Path(name, "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c and contents("original") == before


def test_sixteen_bits_biases_and_no_tokenizer():
    shutil.rmtree("original")
    made = tiny_model(attention_bias=True, tie_word_embeddings=True, bos_token_id=None).bfloat16()
    save_checkpoint(Path("original"), made.config, made.state_dict())
    converted("new", "--producers 2 --fit")
    assert {w.dtype for w in load_file("new/model.safetensors").values()} == {torch.bfloat16}


def test_the_device_holds_a_few_blocks_whatever_the_depth(monkeypatch):
    alive, counts, real = weakref.WeakSet(), [], Layers.block

    def block(*args):
        alive.add(made := real(*args))
        counts.append(len(alive))
        return made

    monkeypatch.setattr(Layers, "block", block)
    converted("new", "--producers 1 --fit")
    assert max(counts) <= 4


def test_an_edit_to_the_model_is_what_is_fitted(original, texts, capsys, monkeypatch):
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda e, ids: 3 * F.embedding(ids, e.weight)
    )
    monkeypatch.setattr(model.Attention, "rotate", lambda self, x, rows: x)
    new = converted("new", "--producers 3 --fit")
    said = float(re.search(r"KL ([\d.]+)", capsys.readouterr().out)[1])
    assert said == pytest.approx(kl(original, new, torch.cat(texts[0].held_out)), abs=1e-3)


def test_layer_by_layer_gradients_are_the_whole_models(original):
    ids = torch.randint(400, (1, 20))
    found = sensitivities(Layers(original.config, original.state_dict(), CPU), [ids, ids], 5)
    halfway = []
    for layer in original.model.layers:
        layer.post_attention_layernorm.register_forward_pre_hook(lambda _, x: halfway.append(x))
    logits = original(ids)[0]
    sampled = torch.multinomial(logits.softmax(1), 1, generator=torch.Generator().manual_seed(5))
    loss = F.cross_entropy(logits, sampled[:, 0], reduction="sum")
    gradients = torch.autograd.grad(loss, [attended for _, attended in halfway])
    sizes = [(x + attended).square().mean(-1, True).sqrt() for x, attended in halfway]
    wanted = [g * size for g, size in zip(gradients, sizes, strict=True)]
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_fit_on_a_file(corpus, texts, refusal):
    Path("text.jsonl").write_text(json.dumps({"body": corpus.read_text()}))
    converted("new", "--producers 3 --fit text.jsonl --text-key body")
    decode = load_tokenizer(Path("original")).decode
    decoded = [decode(ids[0].tolist()) for ids in texts[0].sequences + texts[0].held_out]
    assert len(decoded) == 20 and all(text in corpus.read_text() for text in decoded)
    Path("short.txt").write_text("Too short.")
    line = "--ckpt", "original", "--out", "other", "--producers", 3, "--fit"
    assert "a fit needs 512" in refusal(convert, *line, "short.txt")
    assert "matches no file" in refusal(convert, *line, "absent.txt")
    assert not Path("other").exists()


def test_samples_are_a_corpus_with_the_chats_own_tokens(original, tmp_path):
    edit(Path("original/tokenizer_config.json"), chat_template=TEMPLATE)
    for name in ("a", "b"):
        convert.main(f"--ckpt original --samples 640 --out {name}.jsonl".split())
    assert Path("a.jsonl").read_bytes() == Path("b.jsonl").read_bytes()
    records = json_lines(Path("a.jsonl").read_text().replace("\x85", "").replace("\u2028", ""))
    chats = [record["token_ids"] for record in records if "text" not in record]
    assert len(chats) == 10 and len({json.dumps(record) for record in records}) == 20
    tokenizer = load_tokenizer(Path("original"))
    opening = ChatTemplate(tokenizer).ask("")[:2]
    assert opening[0] == tokenizer.bos_id and all(ids[:2] == opening for ids in chats)
    read = list(file_tokens(Path("a.jsonl"), tokenizer))
    assert all(ids in read for ids in chats)
    shape = ["model.num_hidden_layers=2", "train.teacher=original"]
    train.main(train_args("a.jsonl", tmp_path / "run", *shape))
    sequences = own_text(original, tokenizer, 1024, 0).sequences
    assert 2 < sum(ids[0, :2].tolist() == opening for ids in sequences) < 14


def test_a_sample_is_what_the_model_would_say(original, monkeypatch):
    monkeypatch.setattr(samples, "TEMPERATURES", (0.0,))
    for sample in samples.SampleMaker(original, None, 16, 0).make(5):
        said = original(torch.tensor([sample.ids]))[0].argmax(1).tolist()
        assert len(sample.ids) == 16 and sample.ids[2:] == said[1:-1]


@pytest.mark.parametrize("ids", ["[400]", "[-1]", "[1.0]", '"1 2"', "[true]"])
def test_token_ids_that_are_none(refusal, tmp_path, ids):
    Path("bad.jsonl").write_text(f'{{"text": "a"}}\n{{"token_ids": {ids}}}\n')
    line = train_args("bad.jsonl", tmp_path / "run", "data.tokenizer=original")
    assert "line 2: token_ids" in refusal(train, *line)


def test_without_a_fit_it_says_what_that_costs(capsys, refusal):
    converted("a", "--layer-types pizza-bottom-3")
    assert "add --fit" in capsys.readouterr().err
    converted("b", "--layer-types pizza-top-3")
    assert "train.teacher" in capsys.readouterr().err
    assert read_config(Path("b")).layout.spans
    assert "fit from its original" in refusal(
        convert, *"--ckpt a --out c --producers 2 --fit".split()
    )


@pytest.mark.parametrize(
    "flags, named",
    [
        ("", "give --producers"),
        ("--fit", "needs --producers or"),
        ("--producers 3", "needs --fit"),
        ("--producers 0 --fit", "use 1 or more"),
        ("--producers 7 --fit", "the limit is 6"),
        ("--producers 3 --fit --layer-types pizza-bottom-3", "drop one"),
        ("--producers 3 --fit --kv copy", "needs --layer-types"),
        ("--producers 3 --fit --text-key body", "needs --fit FILE"),
        ("--producers 3 --fit --device tpu", "tpu"),
        ("--layer-types sandwich-top-3 --fit", "cyclic layout; train it with train.init_from"),
        ("--layer-types pizza-bottom-3 --fit --kv average", "drop --kv"),
        ("--layer-types pizza-bottom-3 --seed 1", "needs --fit or --samples"),
        ("--format lckv --sliding-window 4096", "needs --layer-types"),
        ("--layer-types pizza-bottom-3 --sliding-window 4096", "does nothing here"),
        ("--samples 100", ".jsonl"),
        ("--samples 100 --fit", "nothing with --samples"),
    ],
)
def test_flags_that_cannot_be_followed(refusal, flags, named):
    assert named in refusal(convert, "--ckpt", "original", "--out", "new", *flags.split())
    assert not Path("new").exists()


def test_a_sliding_window_is_counted_and_one_longer_than_the_sequences_gets_a_note(capsys):
    edit(Path("original/config.json"), max_position_embeddings=2048)
    layout = "--sharing index --layer-types 0s_1s_2s_3s_4_5 --sliding-window 512"
    converted("new", f"{layout} --fit")
    printed = capsys.readouterr()
    assert "cache saved 50% at 2,048" in printed.out and "neither fitted nor" in printed.err
    converted("unfitted", layout)
    assert "add --fit" in capsys.readouterr().err


@pytest.mark.parametrize("start", ["", "{% generation %}", "{{ strftime_now('%Y') }}"])
def test_samples_of_a_padded_vocabulary_and_odd_templates(trained, capsys, start):
    made = tiny_model(vocab_size=512)
    save_checkpoint(Path("padded"), made.config, made.state_dict(), load_tokenizer(trained))
    edit(Path("padded/tokenizer_config.json"), chat_template=start + TEMPLATE)
    convert.main("--ckpt padded --samples 512 --out a.jsonl".split())
    tokenizer = load_tokenizer(trained)
    texts = [tokenizer.decode(ids) for ids in file_tokens(Path("a.jsonl"), tokenizer)]
    assert ("no sample will be a chat" in capsys.readouterr().err) == ("generation" in start)
    assert any(text.startswith("2025Q") for text in texts) == ("strftime" in start)


@pytest.mark.parametrize("out, mine", [("s.jsonl", "s.jsonl"), ("new", "new/config.json")])
def test_what_appears_at_out_meanwhile_stays_and_so_does_the_work(monkeypatch, out, mine):
    def load(folder):
        Path(mine).parent.mkdir(exist_ok=True)
        Path(mine).write_text("mine")
        return find_folder(folder)

    monkeypatch.setattr("nanolook.storage.hub.find_folder", load)
    flags = ["--samples", "32"] if out == mine else ["--format", "lckv"]
    with pytest.raises(SystemExit, match="taken meanwhile") as stopped:
        convert.main(["--ckpt", "original", "--out", out, *flags])
    kept = Path(stopped.value.code.split()[-1])
    assert Path(mine).read_text() == "mine"
    assert kept.read_text().startswith("{") if out == mine else load_model(kept)


def test_a_format_alone_casts_nothing(original):
    original.model.layers.bfloat16()
    save_checkpoint(Path("original"), original.config, original.state_dict())
    converted("new", "--format lckv")
    before, after = (Path(name, "model.safetensors").read_bytes() for name in ("original", "new"))
    assert before == after
