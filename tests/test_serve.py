"""examples/serve.py on loopback, as OpenAI's own client sees it."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import openai
import pytest
from helpers import json_lines

from nanolook import generate
from nanolook.examples import serve

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions

QUESTION = [{"role": "user", "content": "How is a paragraph wrapped?"}]
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}
FLAGS = "--port 0 --batch-size 2 --queue 2 --window 64 --max-length 1000000"


class Stopped(Exception):
    pass


def stop():
    raise Stopped


@contextmanager
def running(ckpt, key=None):
    """Gives the Server, with its `port`. It runs the script's own main(), in a thread."""
    made, ready = {}, threading.Event()

    def keeping(name, make):
        return lambda *args, **how: made.setdefault(name, make(*args, **how))

    def run():
        with suppress(Stopped):
            serve.main(["--ckpt", str(ckpt), *FLAGS.split()])

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(serve.KEY_VARIABLE, key or "")
        patch.setattr(serve, "Server", keeping("routes", serve.Server))
        patch.setattr(serve.uvicorn, "Server", keeping("http", serve.uvicorn.Server))
        patch.setattr(serve, "notice", lambda line: (made.update(line=line), ready.set()))
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        assert ready.wait(120)
    server = made["routes"]
    server.port = int(made["line"].rpartition(":")[2].removesuffix("/v1"))
    try:
        yield server
    finally:
        made["http"].should_exit = True
        until(lambda: not made["http"].servers[0].is_serving())
        server.engine.calls.put(stop)
        thread.join()


@pytest.fixture(scope="module")
def server(trained):
    with running(trained) as server:
        yield server


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


def post(server, body, path="completions", **headers):
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
    sent = body if isinstance(body, bytes) else json.dumps(body)
    connection.request("POST", f"/v1/{path}", sent, headers)
    return connection


def ask(*args, **headers):
    with closing(post(*args, **headers)) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_idle(server):
    return not (server.unfinished or server.engine.listeners or server.engine.decoder.busy)


def generated(trained, capsys, *flags):
    same = "--json --window 64 --max-new-tokens 12 --temperature 1 --seed 5 --num-samples 2"
    generate.main(["--ckpt", str(trained), *same.split(), "--logprobs", "2", *flags])
    return json_lines(capsys.readouterr().out)


def test_a_chat_has_the_text_of_generate_py_whole_and_streamed(client, trained, capsys):
    wanted = generated(trained, capsys, "--chat", "--prompt", QUESTION[0]["content"])
    how = {"model": "any", "messages": QUESTION, "max_tokens": 12, "seed": 5, "n": 2}
    how |= {"logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**how)
    joined = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(
        **how, stream=True, stream_options={"include_usage": True}
    ):
        joined.handle_chunk(chunk)
    for reply in (whole, joined.current_completion_snapshot):
        assert reply.usage.completion_tokens == sum(len(line["ids"]) for line in wanted)
        for choice, line in zip(reply.choices, wanted, strict=True):
            assert (choice.message.role, choice.message.content) == ("assistant", line["text"])
            assert choice.finish_reason == {"eos": "stop"}.get(line["finish"], "length")
            tokens = choice.logprobs.content
            assert [each.logprob for each in tokens] == pytest.approx(line["logprobs"], abs=1e-5)
            assert {len(each.top_logprobs) for each in tokens} == {2}
    assert reply.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens - 1


def test_a_completion_with_stops_and_several_prompts(client, trained, capsys):
    line, _ = generated(trained, capsys, "--prompt", "def wrap")
    how = {"model": "any", "max_tokens": 12, "seed": 5}
    reply = client.completions.create(prompt=["a", "def wrap"], logprobs=2, **how)
    choice = reply.choices[1]
    assert choice.text == line["text"] and choice.index == 1
    assert choice.logprobs.token_logprobs == pytest.approx(line["logprobs"], abs=1e-5)
    assert choice.logprobs.text_offset[0] == 0 and len(choice.logprobs.tokens) == len(line["ids"])
    stop = line["text"][5:8]
    chunks = list(client.completions.create(prompt="def wrap", stop=stop, stream=True, **how))
    assert "".join(each.choices[0].text for each in chunks) == line["text"].partition(stop)[0]
    assert [each.choices[0].finish_reason for each in chunks if each.choices[0].finish_reason] == [
        "stop"
    ]
    assert [each.id for each in client.models.list()] == [str(trained)]


def test_requests_with_no_seed_get_different_samples(client):
    replies = [client.completions.create(model="any", prompt="a") for _ in range(3)]
    assert len({each.choices[0].text for each in replies}) > 1


def test_lm_eval_gets_the_same_answers(server, client):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalChatCompletion

    model = LocalChatCompletion(base_url=f"{client.base_url}chat/completions", model="any")
    settings = {"until": ["\n\n"], "max_gen_toks": 6, "do_sample": False}
    asked = Instance("generate_until", {}, (model.apply_chat_template(QUESTION), settings), 0)
    wanted = client.chat.completions.create(
        model="any", messages=QUESTION, max_tokens=6, temperature=0, stop="\n\n"
    )
    assert model.generate_until([asked]) == [wanted.choices[0].message.content]


@pytest.mark.parametrize(
    "name, value",
    [
        ("tools", [{"type": "function", "function": {"name": "f"}}]),
        ("frequency_penalty", 0.5),
        ("response_format", {"type": "json_object"}),
        ("temprature", 0),
        ("temperature", -1),
        ("max_tokens", "many"),
        ("stop", ["x" * 300]),
        ("top_logprobs", 2),
        ("n", 10**9),
        ("repetition_penalty", 1e-39),
        ("messages", []),
    ],
)
def test_a_bad_parameter_is_named(client, name, value):
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(model="any", messages=QUESTION, extra_body={name: value})
    assert refused.value.param == name and name in refused.value.message


def test_parameters_that_ask_for_nothing_are_accepted(server):
    idle = {"presence_penalty": 0.0, "tools": None, "user": "me", "stop": None}
    idle |= {"max_tokens": 9, "max_completion_tokens": 0}
    status, reply = ask(server, {"messages": QUESTION, **idle}, "chat/completions")
    assert status == 200 and reply["usage"]["completion_tokens"] == 0
    unread = {"messages": QUESTION, "chat_template_kwargs": {"thinking": True}}
    status, reply = ask(server, unread, "chat/completions")
    assert status == 400 and "thinking" in reply["error"]["message"]


@pytest.mark.parametrize(
    "body, status",
    [
        (b"{", 400),
        (b"[]", 400),
        (b"[" * 100_000, 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (b'{"prompt": [99999]}', 400),
        (b" " * 100_001, 413),
    ],
    ids=range(8),
)
def test_a_bad_body(server, body, status, monkeypatch):
    monkeypatch.setattr(server, "max_body", 100_000)
    found, reply = ask(server, body)
    assert found == status and reply["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_clients_that_leave_free_it(server, stream):
    until(lambda: is_idle(server))
    waiting = [post(server, ENDLESS | {"stream": stream}) for _ in range(4)]
    until(lambda: len(server.engine.listeners) == 4)
    assert ask(server, {"prompt": "a"})[0] == 429
    for connection in waiting:
        connection.close()
    until(lambda: is_idle(server))
    assert ask(server, {"prompt": "a"})[0] == 200


def test_a_request_that_fails_harms_no_other(server, monkeypatch):
    def on_step(step):
        if step.ids[0] == 7:
            raise RuntimeError("on purpose")

    until(lambda: is_idle(server))
    monkeypatch.setattr(server.engine.decoder, "on_step", on_step)
    bodies = [{"prompt": [first], "ignore_eos": True} for first in (7, 8)]
    with ThreadPoolExecutor() as pool:
        (bad, why), (good, _) = pool.map(lambda body: ask(server, body), bodies)
    assert (bad, good, why["error"]["message"]) == (500, 200, "on purpose")
    with client_of(server) as client, pytest.raises(openai.APIError, match="on purpose"):
        list(client.completions.create(model="any", prompt=[7], stream=True, temperature=0))


def test_a_web_page_cannot_use_a_server_with_no_key(server):
    for header in (
        {"Host": "pages.example"},
        {"Origin": "https://pages.example"},
        {"Origin": "null"},
    ):
        assert ask(server, {"prompt": "a"}, **header)[0] == 403
    assert ask(server, {"prompt": "a"}, Origin="http://localhost:3000")[0] == 200


def test_a_key_is_required_beyond_loopback_and_then_checked(trained, refusal, monkeypatch):
    monkeypatch.delenv(serve.KEY_VARIABLE, raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "create_server", None)
        for host in ("0.0.0.0", "::", ""):
            assert serve.KEY_VARIABLE in refusal(serve, "--host", host)
    with running(trained, "secret") as server:
        with client_of(server, "secret") as client:
            assert client.models.list().data
        with client_of(server) as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        assert ask(server, {"prompt": "a"})[0] == 401
