"""Every benchmark at a small size. No test asserts a speed."""

import json
import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from forks import SERVER
from helpers import command, train_args
from internals import Stepper

from nanolook import bench, generate, train
from nanolook.benchmarks import figures, gpu, llama_cpp, serving
from nanolook.benchmarks.decoding import DRAFTED, WARM
from nanolook.benchmarks.quality import Reference
from nanolook.benchmarks.race import in_lockstep, loops
from nanolook.benchmarks.workload import Workload
from nanolook.checkpoint import load_model
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling


@pytest.fixture
def tables(capsys, tmp_path):
    def call(*args):
        files = ["--out", tmp_path / "out.json", "--plot", tmp_path / "plot.png"]
        bench.main([*map(str, [*args, *files]), "--repeats", "1"])
        assert "| --- |" in capsys.readouterr().out and (tmp_path / "plot.png").exists()
        return json.loads((tmp_path / "out.json").read_text())["tables"]

    return call


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a program on PATH that prints the same JSON whatever it is asked."""

    def make(name, output):
        program = tmp_path / name
        program.write_text(f"#!/bin/sh\necho '{json.dumps(output)}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        return program

    return make


@pytest.mark.slow
def test_decode_with_tables_a_draft_model_and_a_users_drafter(tables, trained, tmp_path, refusal):
    file = tmp_path / "warm.tables"
    own = "examples.copy_drafter:CopyDrafter"
    flags = "--ckpt", trained, "--max-new-tokens", 12, "--temperature", 1, "--tables", file
    assert "make it with generate.py" in refusal(bench, "decode", *flags, "--only", WARM)
    generate.main([*map(str, flags), "--prompts", str(bench.PROMPTS), "--rows", "4"])
    before = file.read_bytes()
    names = ["plain", own, WARM, DRAFTED]
    found = tables("decode", *flags, "--draft", trained, "--drafter", own, "--only", *names)
    assert [(row["system"], row["same text"]) for row in found["all prompts"]] == [
        (name, "12/12") for name in names
    ]
    assert "give --rows too" in refusal(bench, "sweep", *flags)
    _, _, empty, warm = tables("sweep", *flags, "--W", "--rows", 4)["sweep"]
    assert warm["tokens/step"] > empty["tokens/step"] and file.read_bytes() == before


def test_edits_beside_the_unedited_model(tables, trained):
    rows = tables("edits", "--ckpt", trained, "--max-new-tokens", 3)["edits"]
    is_same = {row["system"]: row["same text"] == "12/12" for row in rows}
    assert (
        len(rows) == 9 and is_same["a multiply in every MLP"] and is_same["a hook on every block"]
    )


@pytest.fixture
def gguf(stand_in):
    """With stand-ins for the programs that read it."""
    server = stand_in("llama-server", "")
    server.write_text(f'#!/bin/sh\nexec {shlex.join(command("tests/fake_llama_server.py"))} "$@"')
    return stand_in("llama-perplexity", "Mean    KLD:   0.250000 +-   0.01")


def test_decode_beside_its_peers(tables, trained, gguf):
    flags = "--max-new-tokens", 6, "--gguf", gguf
    found = tables("decode", "--ckpt", trained, *flags, "--quantized-gguf", gguf)
    *others, llama, speculating, quantized, _ = found["all prompts"]
    assert others[0]["x llama.cpp"] == pytest.approx(others[0]["tokens/s"] / 10)
    ours, *_, theirs, _, _, _ = found["prefill"]
    assert ours["x llama.cpp"] == pytest.approx(ours["tokens/s"] / theirs["tokens/s"])
    assert (theirs["system"], quantized["tokens/s"]) == ("llama.cpp", pytest.approx(5))
    assert [row["same text"] for row in others] == ["12/12"] * 6
    assert all(row["peak MiB"] > 50 for row in others)
    assert (llama["tokens/step"], speculating["tokens/step"]) == (1, 5 / 4)
    assert len(found["tokens/s by group"]) == 6 and len(found["near ties"]) == 6


def test_decode_at_each_precision(tables, trained, corpus, gguf, refusal, monkeypatch):
    monkeypatch.setattr("nanolook.benchmarks.decoding.in_new_process", lambda *_: (None, 0))
    flags = "--ckpt", trained, "--max-new-tokens", 2, "--only", "llama.cpp", "--gguf", gguf, gguf
    assert "one --gguf file for each" in refusal(bench, "decode", *flags)
    found = tables("decode", *flags, "--weights", "int8", "int4", "--text", corpus)
    int8, llama, _, int4, _, _ = found["speed and KL"]
    assert 0 < int8["KL"] < int4["KL"] / 2 and llama["KL"] == 0.25
    assert int4["tokens/s"] == found["all prompts, int4"][0]["tokens/s"]
    gguf.with_name("llama-server").write_text("#!/bin/sh\nexit 1")
    assert "llama-server could not run" in refusal(bench, "decode", *flags[:-1])


def test_llama_cpp_is_given_the_log_probabilities_of_each_second_half(trained, monkeypatch):
    files = []
    monkeypatch.setattr(llama_cpp, "mean_kl", lambda *job: files.append(job[3].read_bytes()))
    ids = [1, 5, 9, 4, 4, 7, 30, 8, 2]
    Reference(bench.parse(["decode", "--ckpt", str(trained)]), [ids]).kl_of_gguf("", "", False)
    wanted = load_model(trained)(torch.tensor([ids]))[0, 4:8].log_softmax(1).detach()
    size = wanted.shape[1]
    row = [("scale", "f4"), ("least", "f4"), ("levels", "u2", size)]
    (found,) = np.frombuffer(files[0], [("tag", "S8"), ("head", "i4", 12), ("rows", row, 4)])
    assert found["tag"] == b"_logits_" and found["head"].tolist() == [9, size, 1, *ids]
    for (scale, least, levels), each in zip(found["rows"], wanted, strict=True):
        assert scale * levels + least == pytest.approx(each.clamp(min=-16).numpy(), abs=1e-3)


def test_decode_of_chosen_systems(tables, trained):
    found = tables("decode", "--ckpt", trained, "--max-new-tokens", 3, "--only", "auto")
    assert [row["system"] for row in found["all prompts"]] == ["plain", "auto"]
    with pytest.raises(SystemExit, match="no system is called atuo"):
        tables("decode", "--ckpt", trained, "--only", "atuo")


def test_sweep_and_switches(tables, trained):
    flags = "--ckpt", trained, "--max-new-tokens", 5, "--batch-size", 6
    swept = tables("sweep", *flags, *"--W 1 2 --N 3 --G 2 --rows 8 --both-windows".split())
    assert "without looping outputs" not in swept  # in a batch, a prompt has no time of its own
    assert "W=2 N=3 G=2, recomputed" in [row["system"] for row in swept["sweep"]]
    rows = swept["sweep"] + tables("switches", *flags)["switches"]
    assert len(rows) > 10 and {row["same text"] for row in rows} == {"12/12"}


def test_the_largest_batch_fits_its_budget(tables):
    flags = "--config tiny --prompt-length 4 --max-new-tokens 3 --memory 0.5".split()
    rows = tables("throughput", *flags)["throughput"]
    assert [row["batch"] for row in rows] == [2, 5, 5, 5]
    assert all(row["cache MiB"] <= 0.5 for row in rows)
    rounded = tables("throughput", *flags, *"--weights int8 --cache int8".split())["throughput"]
    assert [row["batch"] for row in rounded] == [9, 19, 19, 19]  # a head takes 34 bytes, not 128
    assert all(row["bandwidth's limit"] and row["arithmetic's limit"] for row in rounded)


def test_throughput_beside_llama_cpp(tables, trained, stand_in):
    flags = "--gguf", stand_in("llama-batched-bench", {"t": 2.0, "t_tg": 1.0}), "--batch-size", 3
    found = tables("throughput", "--ckpt", trained, "--max-new-tokens", 4, *flags)
    ours, llama = found["throughput"]
    assert (llama["tokens/s"], llama["decode tokens/s"]) == (3 * 4 / 2, 3 * 3 / 1)
    assert llama["x first"] == pytest.approx(llama["tokens/s"] / ours["tokens/s"])


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux pins threads")
def test_llama_cpp_gets_all_our_cores_from_a_pinned_thread(stand_in):
    program = stand_in("llama-batched-bench", {})
    program.write_text("""#!/bin/sh\nprintf '{"t": %s, "t_tg": 1}' $(env -i nproc)""")
    cores = os.sched_getaffinity(0)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(os.sched_setaffinity, 0, {min(cores)})
        seen, _ = pool.submit(llama_cpp.time_batch, str(program), program, False, 2, 2, 1).result()
    assert seen == len(cores)


def test_batches_double_up_to_the_budget(tables):
    flags = "--config tiny --prompt-length 4 --max-new-tokens 3 --memory 0.5 --dtype bfloat16"
    rows = tables("batches", *flags.split(), "--layouts", "sandwich-top-3")["batches"]
    assert [row["batch"] for row in rows] == [1, 2, 4, 5, 1, 2, 4, 8, 10]
    assert all(row["cache MiB"] <= 0.5 for row in rows)


def test_the_tolerance_and_the_passes(tables, corpus, tmp_path):
    train.main(train_args(corpus, tmp_path / "lckv", "model.layer_types=sandwich-top-3"))
    rows = tables("tolerance", "--ckpt", tmp_path / "lckv", "--prompt-length", 32)["tolerance"]
    assert rows[1]["perplexity"] == pytest.approx(rows[0]["perplexity"], rel=0.01)
    flags = "--prompt-length 32 --groups 1 4 --passes 2".split()
    exact, default, plain, grouped = tables("passes", "--ckpt", tmp_path / "lckv", *flags)["passes"]
    assert exact["KL"] == 0 and default["KL"] < plain["KL"] > grouped["KL"]


def test_settings_of_passes_reach_the_cyclic_layout_or_are_refused(tables, refusal, monkeypatch):
    trained = []
    monkeypatch.setattr(
        "nanolook.benchmarks.layouts.training_call",
        lambda config, *_: lambda: trained.append((config.pass_groups, *config.passes)),
    )
    flags = "--config tiny_lckv --prompt-length 8 --layouts".split()
    tables("layouts", "model.pass_groups=4", *flags, "sandwich-top-3")
    assert trained[-1] == (4, 7, 2)
    assert "only these" in refusal(bench, "layouts", "model.train_kv=true", *flags, "standard")
    assert "cyclic" in refusal(bench, "layouts", "model.pass_groups=4", *flags, "standard")
    assert "cyclic" in refusal(bench, "throughput", "--groups", 4, *flags, "standard")


def test_layouts_and_train(tables):
    rows = tables("layouts", *"--config tiny --layouts 0_0_2s_2_4_4 --prompt-length 8".split())
    assert [row["layout"] for row in rows["layouts"]] == ["standard", "0_0_2s_2_4_4"]
    found = tables("train", *"--config tiny --block 8 --corpus-mib 0.01".split())
    assert [row["system"] for row in found["training step"]] == ["nanolook", "transformers"]
    assert [row["corpus MiB"] for row in found["tokenizing"]] == [0.01, 0.1]


@pytest.mark.slow
def test_the_gpu_check_at_a_small_size(capfd):
    bench.main("gpu --small --repeats 1 --json".split())
    found = json.loads(capfd.readouterr().out)["tables"]
    assert len(found) == 7 and all(found.values()) and found["tests"][0]["passed"]
    assert not [
        row for rows in found.values() for row in rows if any("error" in key for key in row)
    ]


@pytest.mark.slow
def test_a_failing_part_does_not_stop_the_rest(tables, monkeypatch):
    monkeypatch.setattr("multiprocessing.get_context", lambda _: SERVER)  # it starts sooner
    monkeypatch.setattr(gpu, "PARTS", dict.fromkeys(["no such part", "layouts"], (None, 60)))
    found = tables("gpu", "--small")
    assert "KeyError" in found["no such part"][0]["error"] and len(found["layouts"]) == 4


@pytest.mark.parametrize(
    "line, named",
    [
        ("batches --ckpt x --config tiny", "--config: "),
        ("gpu --small --kernels torch", "--kernels: "),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused(refusal, line, named):
    assert named in refusal(bench, *line.split())


@pytest.mark.parametrize("subcommand", ["decode", "throughput"])
def test_llama_cpp_is_looked_for_before_a_model_loads(refusal, subcommand, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    line = subcommand, "--ckpt", tmp_path / "absent", "--gguf"
    assert "add llama.cpp's programs to PATH" in refusal(bench, *line, __file__)
    assert "a.gguf: no such file" in refusal(bench, *line, tmp_path / "a.gguf")


def test_near_ties_give_the_logit_gap_where_texts_first_differ(trained, tmp_path):
    prompt = [1, 5, 9]
    (tmp_path / "one.jsonl").write_text(json.dumps({"ids": prompt}))
    flags = "--ckpt", trained, "--prompts", tmp_path / "one.jsonl", "--max-new-tokens", 4
    workload = Workload(bench.parse(["sweep", *map(str, flags)]))

    def peer(_, plain):
        return replace(plain, ids=[*plain.ids[:2], plain.ids[2] + 1])

    ours, theirs = workload.compare("", {}, {"peer": peer}).tables["near ties"]
    (plain,) = Decoder(workload.model).generate([prompt], workload.settings)
    logits = load_model(trained)(torch.tensor([prompt + plain.ids[:2]]))[0, -1].tolist()
    gap = logits[plain.ids[2]] - logits[plain.ids[2] + 1]
    assert (ours["flips"], theirs["flips"], theirs["in tokens"]) == (0, 1, 3)
    assert theirs["largest logit gap"] == pytest.approx(gap, abs=1e-3)


def test_the_figures_follow_from_their_rows(
    trained, gguf, stand_in, tmp_path, monkeypatch, refusal
):
    stand_in("llama-batched-bench", {"t": 2.0, "t_tg": 1.0})
    monkeypatch.setattr("nanolook.benchmarks.decoding.in_new_process", lambda *_: (None, 0))
    (tmp_path / "one.jsonl").write_text('{"prompt": "def wrap(text):"}')
    monkeypatch.setattr(bench, "PROMPTS", tmp_path / "one.jsonl")
    measure = bench.measure
    briefly = {"max_new_tokens": 2, "prompt_length": 8}
    monkeypatch.setattr(bench, "measure", lambda a: vars(a).update(briefly) or measure(a))
    line = ["figures", "--ckpt", trained, "--large-ckpt", trained, "--gguf", *[gguf] * 4]
    line += ["--dir", tmp_path / "the figures", "--repeats", 1, "--out", tmp_path / "all.json"]
    assert len(list(figures._commands(bench.parse([*map(str, line)])))) == 12
    assert "no part is called" in refusal(bench, *line, "--only", "decode", "bach")
    bench.main([*map(str, line), "--only", "decode", "prefixes", "batch"])
    found = json.loads((tmp_path / "all.json").read_text())["tables"]
    whole = json.loads((tmp_path / "the figures/decode.json").read_text())["tables"]
    assert [row["KL"] for row in found["decode"]] == [row["KL"] for row in whole["speed and KL"]]
    for row in found["decode"]:  # the stand-in's faster way gives 10 tokens a second
        assert row["x llama.cpp"] == pytest.approx(row["tokens/s"] / 10)
    ours, theirs = found["batch"]
    assert theirs["x first"] == pytest.approx(32 / ours["tokens/s"])
    assert len(found["prefixes"]) == 3 and (tmp_path / "the figures/decode.png").exists()
    assert "| 4 bits | auto |" in (tmp_path / "the figures/figures.md").read_text()


def test_no_benchmark_gains_from_a_prompt_that_it_has_timed_before(trained):
    decoder = Decoder(load_model(trained))
    fed = Stepper.of(decoder).watch_prompts()
    for _ in range(2):
        in_lockstep({"plain": decoder}, [[1, 2, 3]], Sampling(1))
        serving._serve(decoder, 5, 1)
    assert fed == [3, 5, 3, 5]


def test_what_counts_as_a_loop():
    assert loops([*range(40), *[1, 2, 3] * 20]) and not loops([*range(100), *range(12)])
