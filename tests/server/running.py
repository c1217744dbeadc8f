"""A real server on loopback."""

import http.client
import json
import re
import socket
import time
from functools import cached_property
from urllib.parse import urlsplit

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

# One token of the served model, so that a bias makes it call a tool.
WHOLE_CALL = 'On it. <tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>\n'
KEYS = "first-key", "second-key"
ENDLESS = {"prompt": "a", "max_tokens": None, "ignore_eos": True}
_OPENAI_FIELDS = {
    *openai.types.CompletionCreateParams.__args__[0].__annotations__,
    *openai.types.chat.CompletionCreateParams.__args__[0].__annotations__,
}


def serve(model, *flags):
    own = "--load-format=dummy", "--port=0", "--served-model-name=tiny", "--num-threads=1"
    return ["tierline", "serve", model, *own, *flags]


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return True


class Server:
    def __init__(self, job, key=None):
        self.job, self.key = job, key
        self.url = re.search(r"Serving .* on (\S+)", job.wait_for("Serving ").output)[1]
        self.address = urlsplit(self.url).hostname, urlsplit(self.url).port
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "-", max_retries=0)

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key=self.key or "-", max_retries=0)

    def prompt(self, **body):
        """What a chat request with these fields shows the model."""
        tokens = self.ask("/tokenize", body).json["tokens"]
        return self.ask("/detokenize", {"tokens": tokens}).json["prompt"]

    def open(self, path, body=None, receive_buffer=None, **headers):
        """Sends a request. The connection's `getresponse` gives the reply."""
        connection = http.client.HTTPConnection(*self.address, timeout=60)
        connection.sock = socket.socket()
        connection.sock.settimeout(60)
        if receive_buffer:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.sock.connect(self.address)
        if self.key:
            headers.setdefault("authorization", f"Bearer {self.key}")
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, **headers):
        connection = self.open(path, body, **headers)
        reply = connection.getresponse()
        reply.text = reply.read().decode()
        connection.close()
        reply.json = json.loads(reply.text) if reply.text.startswith("{") else None
        return reply

    def complete(self, prompt="Hello", **fields):
        return self.client.completions.create(model="tiny", prompt=prompt, **_split(fields))

    def chat(self, content="Hello", **fields):
        messages = fields.pop("messages", [{"role": "user", "content": content}])
        return self.client.chat.completions.create(
            model="tiny", messages=messages, **_split(fields)
        )

    def token(self, text):
        [token] = self.ask("/tokenize", {"prompt": text}).json["tokens"]
        return token

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics").text)
        found = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        assert found, name
        return sum(found)

    def has_running(self, count):
        return eventually(lambda: self.metric("vllm:num_requests_running") == count)


def _split(fields):
    """The SDK takes only OpenAI's own fields by name."""
    extras = fields.keys() - _OPENAI_FIELDS
    own = {name: value for name, value in fields.items() if name not in extras}
    return {**own, "extra_body": {name: fields[name] for name in extras}}
