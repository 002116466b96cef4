"""An OpenAI-compatible server for any checkpoint that generate.py can run (the `serve` extra).

The main thread steps the decoder, and another thread speaks HTTP. See docs/serving.md.
"""

import asyncio
import ipaddress
import json
import os
import queue
import secrets
import socket
import threading
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Callable
from functools import partial
from urllib.parse import urlsplit

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from nanolook.cli import decoders, options
from nanolook.config import at_least, at_most
from nanolook.decoding.decode import Decoder
from nanolook.decoding.generation import Completion, Event, Sampling
from nanolook.errors import Parser, UserError, command, first_line, naming, notice, require
from nanolook.examples import openai_format as api

KEY_VARIABLE = "NANOLOOK_API_KEY"  # a flag would show the key to the machine's other users
BODY_BYTES = 64  # for each token of --max-length; tokenizing much more would stall the others
MAX_LENGTH = 2048  # tokens
CHUNK_INTERVAL = 0.125  # seconds; a chunk for every token would take a core from the kernels
Listener = Callable[[Event], object]
Inbox = asyncio.Queue[tuple[int, Event] | None]  # a choice and its event, or None at the end


class Engine:
    """Runs the decoder. Other threads queue their calls, which it makes between two steps."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.calls = queue.SimpleQueue[Callable[[], None]]()
        self.listeners: dict[int, Listener] = {}  # by request

    def add(self, texts: list[tuple[list[int], Sampling]], listeners: list[Listener]) -> None:
        for (prompt, sampling), listener in zip(texts, listeners, strict=True):
            try:
                self.listeners[self.decoder.add(prompt, sampling)] = listener
            except Exception as error:  # it must not end the other requests
                listener(Completion(0, finish="error", error=error))

    def cancel(self, listeners: list[Listener]) -> None:
        for index in [index for index, own in self.listeners.items() if own in listeners]:
            self.decoder.cancel(index)
            del self.listeners[index]

    def run(self) -> None:
        while True:
            while not self.decoder.busy or not self.calls.empty():
                self.calls.get()()
            for event in self.decoder.step():
                self.listeners[event.index](event)
                if isinstance(event, Completion):
                    del self.listeners[event.index]


class Server:
    """The routes. They all run in one event loop."""

    def __init__(self, engine: Engine, args: Namespace) -> None:
        self.engine = engine
        self.key = os.environ.get(KEY_VARIABLE)
        self.served = api.Served(engine.decoder, args.ckpt or "nanolook", args.max_length)
        self.max_body = BODY_BYTES * max(args.max_length, MAX_LENGTH)
        self.capacity = args.batch_size + args.queue
        self.unfinished: dict[Inbox, int] = {}  # the texts of each open request
        self.tasks: set[asyncio.Task[None]] = set()
        self.app = FastAPI(dependencies=[Depends(self.authorize)], openapi_url=None)
        for kind in (HTTPException, UserError, ClientDisconnect):
            self.app.add_exception_handler(kind, refusal)
        self.app.get("/v1/models")(self.models)
        self.app.post("/v1/completions")(self.complete_text)
        self.app.post("/v1/chat/completions")(self.complete_chat)

    async def authorize(self, request: Request) -> None:
        if self.key:
            given = request.headers.get("authorization", "").encode("latin-1")
            if not secrets.compare_digest(given, f"Bearer {self.key}".encode()):
                raise HTTPException(401, "the API key is missing or wrong")
        elif not all(is_local(request.headers.get(key, "localhost")) for key in ("host", "origin")):
            # Otherwise any web page could use the model, through its visitor's browser.
            raise HTTPException(403, f"only localhost may ask; set {KEY_VARIABLE} to allow others")

    async def models(self) -> api.Json:
        model = {"id": self.served.name, "object": "model", "created": 0, "owned_by": "nanolook"}
        return {"object": "list", "data": [model]}

    async def complete_text(self, request: Request) -> Response:
        asked = api.AskedText.parse(await self.read_body(request))
        self.require_room(asked.count)
        return await self.answer(request, api.TextReply(self.served, asked))

    async def complete_chat(self, request: Request) -> Response:
        asked = api.AskedChat.parse(await self.read_body(request))
        self.require_room(asked.n)
        return await self.answer(request, api.ChatReply(self.served, asked))

    async def read_body(self, request: Request) -> bytes:
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > self.max_body:
                raise HTTPException(413, f"the body has more than {self.max_body:,} bytes")
        return bytes(body)

    def require_room(self, count: int) -> None:
        if count > self.capacity:
            raise api.BadParameter("n", f"{count} texts are too many; the limit is {self.capacity}")
        if count + sum(self.unfinished.values()) > self.capacity:
            raise HTTPException(429, "the queue is full; try again later")

    async def answer(self, request: Request, reply: api.Reply) -> Response:
        inbox: Inbox = asyncio.Queue()
        listeners = [self.listener(inbox, choice) for choice in range(len(reply.texts))]
        self.engine.calls.put(partial(self.engine.add, reply.texts, listeners))
        self.unfinished[inbox] = len(listeners)
        task = asyncio.create_task(self.clean_up(request, inbox, listeners))
        self.tasks.add(task)  # the loop itself does not keep a task alive
        task.add_done_callback(self.tasks.discard)
        if reply.asked.stream:
            return StreamingResponse(stream(inbox, reply), media_type="text/event-stream")
        while not reply.is_finished:
            await receive(inbox, reply)
        return JSONResponse(reply.whole())

    def listener(self, inbox: Inbox, choice: int) -> Listener:
        """For the engine's thread to call."""

        def deliver(event: Event) -> None:
            inbox.put_nowait((choice, event))
            if isinstance(event, Completion) and inbox in self.unfinished:
                self.unfinished[inbox] -= 1

        loop = asyncio.get_running_loop()
        return lambda event: loop.call_soon_threadsafe(deliver, event)

    async def clean_up(self, request: Request, inbox: Inbox, listeners: list[Listener]) -> None:
        await request.receive()  # returns once the client has left, or has its whole answer
        self.engine.calls.put(partial(self.engine.cancel, listeners))
        del self.unfinished[inbox]
        inbox.put_nowait(None)


async def receive(inbox: Inbox, reply: api.Reply) -> None:
    """Waits for an event, and adds all that have come to the reply."""
    items = [await inbox.get()]
    items += [inbox.get_nowait() for _ in range(inbox.qsize())]
    for item in items:
        if item is None:
            raise ClientDisconnect
        choice, event = item
        if isinstance(event, Completion) and event.error:
            raise HTTPException(500, first_line(event.error))
        reply.add(choice, event)


async def stream(inbox: Inbox, reply: api.Reply) -> AsyncIterator[str]:
    try:
        yield as_events(reply.first_chunks())
        due = 0.0
        while not reply.is_finished:
            await receive(inbox, reply)
            if reply.is_finished or time.monotonic() >= due:
                due = time.monotonic() + CHUNK_INTERVAL
                yield as_events(reply.chunks())
        yield "data: [DONE]\n\n"
    except HTTPException as error:  # the status has been sent already
        yield as_events([api.error_body(error.status_code, error.detail)])
    except ClientDisconnect:
        return


def as_events(chunks: list[api.Json]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


async def refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse(api.error_body(error.status_code, error.detail), error.status_code)
    return JSONResponse(api.error_body(400, error), 400)


def is_local(address: str) -> bool:
    """For a Host or an Origin header."""
    try:
        host = urlsplit(address if "//" in address else f"//{address}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def parse(argv: list[str] | None) -> Namespace:
    parser = Parser(description=__doc__)
    options.add_model_flags(parser)
    decoders.add_flags(parser)
    add = parser.add_argument_group("serving").add_argument
    add("--host", default="127.0.0.1", help=f"any but loopback needs a key in {KEY_VARIABLE}")
    add("--port", type=int, default=8000, help="default 8000; 0 picks a free one")
    add("--batch-size", type=int, default=16, help="texts that run at once; default 16")
    add("--queue", type=int, default=256, help="texts that may wait; default 256")
    add("--max-length", type=int, help=f"tokens of a prompt and its answer; default {MAX_LENGTH}")
    args = parser.parse_args(argv)
    decoders.settle_flags(parser, args)
    at_least(0, args, "port queue")
    at_least(2, args, "max_length")
    at_most(65535, args, "port")
    args.url_host = f"[{args.host}]" if ":" in args.host else args.host
    is_safe = is_local(args.url_host) or os.environ.get(KEY_VARIABLE)
    require(is_safe, f"--host {args.host} is open to other machines; set a key in {KEY_VARIABLE}")
    return args


@command
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    family = socket.AF_INET6 if ":" in args.host else socket.AF_INET
    with socket.create_server((args.host, args.port), family=family, backlog=1024) as listening:
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # tokens must not wait
        decoder = decoders.load(args, args.batch_size)
        context = decoder.runner.context
        args.max_length = args.max_length or min(MAX_LENGTH, context)
        fits = args.window or args.max_length <= context
        require(fits, f"--max-length exceeds the model's context of {context}; lower it")
        with naming(f"--max-length {args.max_length}"):
            decoder.reserve(args.max_length)  # so that no request can take the memory of another
        engine = Engine(decoder)
        config = uvicorn.Config(Server(engine, args).app, log_level="warning", ws="none")
        speak_http = partial(uvicorn.Server(config).run, [listening])
        threading.Thread(target=speak_http, daemon=True).start()
        decoders.announce(args, decoder)
        notice(f"serving at http://{args.url_host}:{listening.getsockname()[1]}/v1")
        try:
            engine.run()
        finally:  # after Ctrl-C
            decoders.save_tables(args, decoder)


if __name__ == "__main__":
    main()
