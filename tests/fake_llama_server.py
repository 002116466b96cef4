"""Stands in for llama-server: 5 tokens a second, or 10 when it speculates."""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

FLAGS = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=True))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"status": "ok"})

    def do_POST(self):
        assert self.headers["Authorization"] == f"Bearer {os.environ['LLAMA_API_KEY']}"
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert len(asked["prompt"]) + asked["n_predict"] <= int(FLAGS["-c"])
        steps = asked["n_predict"] - 1
        timings = {"prompt_ms": 1000, "predicted_ms": 200 * steps}
        if "--spec-type" in FLAGS:
            timings |= {"predicted_ms": 100 * steps, "draft_n_accepted": 1}
        self.answer({"tokens": [7] * asked["n_predict"], "timings": timings})

    def answer(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


assert FLAGS["--host"] == "127.0.0.1"
HTTPServer((FLAGS["--host"], int(FLAGS["--port"])), Handler).serve_forever()
