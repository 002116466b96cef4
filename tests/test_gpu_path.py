"""What a GPU would be asked to do, counted without one. test_kernels.py runs on a real one."""

import copy
import gc
import json
import os
import random
import subprocess
from argparse import Namespace
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import LAYOUTS, carrying, tiny_model
from internals import Stepper, setup_cost
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from nanolook.benchmarks import gpu as gpu_check
from nanolook.benchmarks import llama_cpp, race, timing
from nanolook.config import TrainConfig
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Sampling
from nanolook.decoding.prefill import Prefill
from nanolook.decoding.tuning import tune
from nanolook.drafters.adaptive import Adaptive
from nanolook.drafters.draft import Drafter, Tree
from nanolook.drafters.draft_model import DraftModel
from nanolook.errors import UserError, notice_once
from nanolook.hardware import pick_dtype
from nanolook.kernels import attention, causal, rmsnorm, rope, store, swiglu
from nanolook.kernels.attention import tree_attention
from nanolook.kernels.fast_paths import TRITON_KERNELS, fast_paths
from nanolook.kernels.runtime import backends
from nanolook.kvcache import Streaming
from nanolook.lookahead import Lookahead
from nanolook.model import Stack
from nanolook.training.optimize import is_half

triton = pytest.importorskip("triton")
from fake_gpu import STREAMS, Cuda, FakeGPU, is_capturing  # noqa: E402


@pytest.fixture
def gpu(monkeypatch):
    notice_once.cache_clear()
    return FakeGPU(monkeypatch)


def on(gpu, dtype=torch.float32, kernels="auto", **settings):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 8192}
    model = tune(tiny_model(**shape | settings).to(dtype), kernels)
    gpu.let_references_answer(model.ops)
    return model


def text(length, seed=0):
    return random.Random(seed).choices(range(12), k=length)


def ids_of(decoder, prompts, count=4):
    return [done.ids for done in decoder.generate(prompts, Sampling(count))]


@pytest.mark.one_in(5)
@pytest.mark.parametrize("drafter", [Drafter, Lookahead, Adaptive])
@pytest.mark.parametrize("reuses, first", [(True, 5), (False, 200)])
def test_a_chat_builds_and_captures_next_to_nothing(gpu, drafter, reuses, first):
    model = on(gpu, torch.bfloat16, num_hidden_layers=2)
    decoder = Decoder(model, drafter=drafter())
    ids_of(decoder, [text(first)], 16)
    warm = set(gpu.builds)
    chat = []
    for turn, asked in enumerate([1, 16, 37, 64, 3, 290, 48, 129]):
        chat += text(asked, turn)
        if not reuses:
            decoder.forget_prefixes()
        chat += ids_of(decoder, [chat], 24)[0]
    assert {name for _, name, _ in warm} >= {"attention_kernel", "rope_kernel", "store_kernel"}
    assert len(gpu.builds - warm) <= 2, gpu.builds - warm
    assert max(Counter(call.plan for call in gpu.captures).values()) <= 2


def test_a_cache_takes_headroom_only_from_spare_memory(gpu):
    def length(free, keep=True, **settings):
        gpu.free = free
        return Stepper(on(gpu, **settings)).start(100, keep=[0] * keep).cache.shape.max_length

    assert length(1 << 34) == 4096
    assert length(1 << 34, max_position_embeddings=512) == 512
    assert length(1 << 17) == length(1 << 34, keep=False) == 128


def test_a_draft_model_takes_little_headroom_and_leaves_the_model_its_graphs(gpu):
    gpu.free = 1 << 24
    model = on(gpu, num_hidden_layers=1)
    decoder = Decoder(model, drafter=DraftModel(model, 3), batch_size=STREAMS + 1)
    ids_of(decoder, [text(5, seed) for seed in range(STREAMS + 1)])
    assert Stepper.of(decoder).graphs
    assert Stepper.of_draft_model(decoder).nbytes < gpu.free / 4


def test_a_users_attention_gets_no_sizes_that_only_tritons_can_bear(gpu):
    model = on(gpu, num_hidden_layers=1)
    model.ops.attention = lambda *args: tree_attention(*args)
    decoder = Decoder(model)
    assert prompt_calls(gpu, decoder, [text(1100)]) == [(1, 1024), (1, 76)]
    assert Stepper.of(decoder).cache.shape.max_length < 4096


@torch.inference_mode()
def test_a_chunk_never_exceeds_the_room_of_its_ring(gpu):
    stepper = Stepper(on(gpu, kernels="torch"), streaming=Streaming(4, 600))
    stepper.read(text(1500))
    assert max(call.plan.nodes for call in gpu.calls) == stepper.cache.shape.max_staged


def test_graphs_warm_up_and_capture_on_a_stream_of_their_own(gpu):
    model = on(gpu)
    decoders = [Decoder(model, drafter=Lookahead()) for _ in range(2)]
    streams = []
    for decoder in decoders:
        gpu.calls.clear()
        ids_of(decoder, [text(9)], 8)
        steps = [call for call in gpu.calls if call.plan.static]
        assert len(gpu.captures) > 1 and {call.device for call in steps} == {gpu.device}
        (stream,) = {call.stream for call in steps}
        assert gpu.default_stream in stream.waited_for and gpu.stream is gpu.default_stream
        streams.append(stream)
    assert len({*streams, gpu.default_stream}) == 3


@torch.inference_mode()
def stepped(gpu, stepper):
    """How often the model's Python runs for one step."""
    gpu.calls.clear()
    stepper.step(Tree(1))
    return len(gpu.calls)


def ready(model):
    """A prompt has been read, which has shown what code the model consists of."""
    stepper = Stepper(model)
    stepper.read([1], spare=7)
    return stepper


def test_no_stream_is_shared_when_pytorch_hands_it_out_again(gpu, capsys):
    model = on(gpu, kernels="graphs", num_hidden_layers=1)
    steppers = [ready(model) for _ in range(STREAMS + 1)]
    for stepper in steppers:
        stepper.step(Tree(1))
    assert len({call.stream for call in gpu.captures}) == len(gpu.captures) == STREAMS
    assert "without CUDA graphs" in capsys.readouterr().err
    freed = gpu.captures[7].stream
    del steppers[7]
    gc.collect()
    assert stepped(gpu, ready(model)) == 2 and gpu.captures[0].stream is freed


def test_graphs_stand_aside_for_hooks_and_follow_the_model(gpu):
    model = tune(tiny_model(), "graphs")
    mlp = model.model.layers[0].mlp
    stepper = ready(model)
    assert [stepped(gpu, stepper), stepped(gpu, stepper)] == [2, 0]
    for register in (mlp.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda *_: None):
            assert [stepped(gpu, stepper) for _ in range(3)] == [1, 1, 1]
    assert [stepped(gpu, stepper) for _ in range(3)] == [1, 2, 0]
    for name, value in (("up_proj", copy.deepcopy(mlp.up_proj)), ("gain", 2.0)):
        setattr(mlp, name, value)
        assert [stepped(gpu, stepper) for _ in range(3)] == [1, 2, 0]


def test_a_step_that_cannot_be_captured_still_runs(gpu, capsys):
    model = tune(tiny_model(), "graphs")
    wanted = ids_of(Decoder(model), [text(5)])

    def waits(gate, up):
        if is_capturing():
            raise RuntimeError("operation not permitted when stream is capturing")
        return F.silu(gate) * up

    model.ops.swiglu = waits
    decoder = Decoder(model)
    assert ids_of(decoder, [text(5)]) == wanted and gc.isenabled()
    assert "not permitted" in capsys.readouterr().err and stepped(gpu, Stepper.of(decoder)) == 1
    assert not gpu.left_capturing


def test_ctrl_c_in_a_capture_takes_the_other_graphs_with_it(gpu):
    def interrupted(gate, up):
        if is_capturing() and gate.shape[1] > 1:
            raise KeyboardInterrupt
        return F.silu(gate) * up

    model = tune(tiny_model(), "graphs")
    model.ops.swiglu = interrupted
    stepper = ready(model)
    stepper.step(Tree(1))
    with pytest.raises(KeyboardInterrupt):
        stepper.step(Tree.of([1, 2], [-1, 0]))
    assert not stepper.graphs and stepped(gpu, stepper) == 2


def test_the_first_launch_of_a_kernel_costs_no_graph(gpu, monkeypatch):
    for module in (attention, rmsnorm, rope, store, swiglu):
        monkeypatch.delitem(vars(module), "tl", raising=False)  # as in a new process
    stepper = ready(tune(tiny_model(num_hidden_layers=1)))
    assert [stepped(gpu, stepper), stepped(gpu, stepper.start(8))] == [2, 0]


@pytest.mark.parametrize("carries", [False, True])
def test_one_graph_serves_any_number_of_passes(gpu, monkeypatch, carries):
    if carries:
        monkeypatch.setattr(Stack, "one_pass", carrying(Stack.one_pass))
    layout = {"sharing": "index", "layer_types": "1_1_3_3", "initializer_range": 0.08}
    prefill = Prefill(chunk=24)
    texts = [text(72), [1] * 48, text(24, 1)]
    wanted = Stepper(tiny_model(**layout), prefill=prefill).start(72, 3).feed(*texts)
    gpu.calls.clear()
    stepper = Stepper(tune(tiny_model(**layout), "graphs"), prefill=prefill).start(72, 3)
    for _ in range(2):
        found = stepper.start(72, 3).feed(*texts)
        torch.testing.assert_close(found, wanted, atol=1e-6, rtol=0)  # padding changes the sums
    assert [len(each.parts) for each in stepper.graphs.values()] == ([] if carries else [5] * 3)
    assert len(gpu.captures) == (1 if carries else 3)


def test_captures_are_left_out_of_pacing_and_of_the_benchmark(gpu, monkeypatch):
    monkeypatch.setattr("time.perf_counter", lambda: 100.0 * len(gpu.captures))
    decoder = Decoder(on(gpu), drafter=Adaptive(4))
    (done,) = race.in_lockstep({"": decoder}, [text(5)], Sampling(6))[""]
    assert decoder.decode_s >= 100 and done.decode_s == 0
    assert setup_cost(decoder.drafter) == 100


@pytest.mark.parametrize("drafter", [Drafter, Lookahead, partial(Adaptive, 8)])
@pytest.mark.parametrize("how", [{}, {"temperature": 1, "top_p": 0.9, "repetition_penalty": 1.2}])
def test_a_step_of_a_batch_reads_the_device_once(gpu, drafter, how):
    reads = [0]

    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            waits = "tolist item cpu nonzero __bool__ __int__ __float__ __index__".split()
            reads[-1] += func.__name__ in waits
            return func(*args, **kwargs or {})

    decoder = Decoder(on(gpu, num_hidden_layers=1), None, drafter(), batch_size=3)
    for seed in range(3):
        decoder.add(text(4, seed), Sampling(10, **how))
    decoder.step()  # the prefill
    while decoder.busy:
        with Counting():
            decoder.step()
        reads.append(0)
    assert set(reads[:-1]) == {1}


@pytest.fixture
def attended(monkeypatch):
    """Runs a model on no device, and gives what each call of PyTorch's attention was handed."""
    calls = []

    def spy(q, k, v, mask, **_):
        cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        grouped = q.shape[1] != k.shape[1]
        calls.append(Namespace(cudnn=cudnn, masked=mask is not None, grouped=grouped))
        return q + 0

    def run(sequential=False, length=6, dtype=torch.float32, **settings):
        calls.clear()
        model = tiny_model(**settings).to("meta", dtype)
        model(torch.zeros(1, length, dtype=torch.long, device="meta"), sequential)
        return calls

    tiny_model()  # its kernels are compared with their references before the spy can see that
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    return run


def test_only_training_on_round_lengths_with_no_mask_may_use_cudnn(attended):
    assert all(call.cudnn for call in attended(length=1024))
    assert attended(length=1024, **LAYOUTS["lckv"])[-2].cudnn
    assert not any(call.cudnn for length in range(16, 512, 48) for call in attended(length=length))
    for masked in (LAYOUTS["sliding"], LAYOUTS["lckv"] | {"pass_groups": 2}):
        assert {call.cudnn for call in attended(length=1024, **masked) if call.masked} == {False}
    with torch.no_grad():
        assert {call.cudnn for call in attended(length=1024)} == {False}
        assert {call.cudnn for call in attended(True, **LAYOUTS["lckv"])} == {False}
    assert {call.cudnn for call in attended(length=1)} == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert all(call.cudnn for call in attended(length=1))


def test_heads_stay_grouped_only_for_flash(attended, monkeypatch):
    monkeypatch.setattr(backends, "is_ampere", lambda device: True)
    assert {call.grouped for call in attended()} == {False}  # float32
    calls = attended(dtype=torch.bfloat16, **LAYOUTS["sliding"])
    assert [call.grouped for call in calls][-4:] == [False, False, True, True]


def test_those_choices_break_no_compiled_graph():
    q, k = (torch.zeros(1, heads, 5, 8, device="meta") for heads in (4, 2))
    assert torch.compile(causal.sdpa, backend="eager", fullgraph=True)(q, k, k).shape == q.shape


def prompt_calls(gpu, decoder, prompts):
    gpu.calls.clear()
    ids_of(decoder, prompts, 1)
    return [(call.batch, call.plan.nodes) for call in gpu.calls]


def test_prompts_enter_in_calls_of_a_gpus_size(gpu):
    model = on(gpu, num_hidden_layers=1)
    assert prompt_calls(gpu, Decoder(model), [text(4096)]) == [(1, 4096)]
    uneven = [text(length, seed=length) for length in (500, 400, 450, 300)]
    assert prompt_calls(gpu, Decoder(model, batch_size=4), uneven) == [(4, 500)]
    chosen = Decoder(model, prefill=Prefill(chunk=300))
    assert prompt_calls(gpu, chosen, [text(600)]) == [(1, 300)] * 2
    streamed = Decoder(model, streaming=Streaming(4, 400))  # its ring at most doubles
    assert prompt_calls(gpu, streamed, [text(800)]) == [(1, 400)] * 2


@pytest.mark.parametrize("layout", ["yoco", "lckv", "sliding"])
@pytest.mark.parametrize("sequential", [False, True])
def test_a_prompts_logits_are_those_on_a_cpu(monkeypatch, layout, sequential):
    ids = text(20 if sequential else 600)
    prefill = Prefill(groups=1, sequential=sequential, tolerance=0.01, passes=9)

    @torch.inference_mode()
    def logits(model):
        return Stepper(model, prefill=prefill).read(ids, True)

    model = tiny_model(max_position_embeddings=1024, **LAYOUTS[layout])
    wanted = logits(model)
    gpu = FakeGPU(monkeypatch)
    gpu.let_references_answer(tune(model).ops)
    torch.testing.assert_close(logits(model), wanted, atol=1e-4, rtol=0)
    assert len(gpu.captures) == (layout != "yoco")


@pytest.mark.parametrize(
    "gcc, why",
    [(None, "C compiler"), ("echo 'x.c:1: fatal error: Python.h: No such file' >&2", "Python.h")],
)
def test_auto_falls_back_where_triton_cannot_build(gpu, monkeypatch, tmp_path, capfd, gcc, why):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    if gcc:
        (tmp_path / "gcc").write_text(f"#!/bin/sh\n{gcc}\nexit 1\n")
        (tmp_path / "gcc").chmod(0o755)
    driver = triton.runtime.driver.active  # the real one compiles its own module when first asked
    driver.get_current_device = lambda: triton.runtime.build.compile_module_from_src("", "utils")
    device = Cuda("cpu:1" if gcc else "cpu:2")  # each device is tried once
    chosen = fast_paths("auto", device)
    assert "graphs" in chosen and not chosen & TRITON_KERNELS
    (line,) = capfd.readouterr().err.splitlines()
    assert why in line
    with pytest.raises(UserError, match=why):
        fast_paths("triton", device)


def test_an_old_card_gets_pytorchs_kernels_and_a_dtype_that_it_has(gpu, capsys):
    def choices():
        triton_runs = bool(fast_paths("auto", gpu.device) & TRITON_KERNELS)
        return triton_runs, pick_dtype("auto", gpu.device), is_half(TrainConfig(), gpu.device)

    assert choices() == (True, torch.bfloat16, True)
    gpu.capability = 7, 5
    assert choices() == (False, torch.float16, False)
    (line,) = capsys.readouterr().err.splitlines()
    assert "Tesla T4" in line


@pytest.fixture
def chosen(monkeypatch):
    """Two GPUs, and the list of those that were made the current one."""
    chosen = [0]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: chosen[-1])
    return chosen


def test_a_measured_process_takes_the_chosen_gpu(chosen):
    assert timing.measured(lambda device: chosen[-1], torch.device("cuda:1"))[0] == 1


def test_each_part_of_the_check_and_its_programs_take_the_chosen_gpu(chosen, monkeypatch, tmp_path):
    def program(line, env=None, **_):
        sees = json.dumps((env or os.environ)["CUDA_VISIBLE_DEVICES"])
        return subprocess.CompletedProcess(line, 0, f'[{{"avg_ns": {sees[1:-1]}e9}}]', "")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    monkeypatch.setattr(subprocess, "run", program)
    monkeypatch.setattr(os, "setpgrp", lambda: None)
    gpu_check.run_part("tests", Namespace(small=False), torch.device("cuda:1"), tmp_path / "rows")
    assert chosen[-1] == 1 and " 3e9" in (tmp_path / "rows").read_text()
    peer = tmp_path / "llama-batched-bench"
    peer.write_text("""#!/bin/sh\nprintf '{"t": %s, "t_tg": 1}' $CUDA_VISIBLE_DEVICES""")
    peer.chmod(0o755)
    assert llama_cpp.time_batch(str(peer), peer, True, 2, 2, 1) == (3, 1)
