"""A real server in a child process."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

MODULE = sys.executable, "-m", "fastdeploy_rocm.entrypoints.openai.api_server"
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Server:
    def __init__(self, *flags, command=MODULE, **env):
        words = [*command, "--port", "0", "--num-threads", "1", *map(str, flags)]
        self.process = subprocess.Popen(
            words, stderr=subprocess.PIPE, text=True, env=os.environ | env
        )
        self.log, self.key = "", None

    def wait(self):
        while not (found := re.search(r"serving .* at (http://127.0.0.1:(\d+))", self.log)):
            line = self.process.stderr.readline()
            assert line, self.log
            self.log += line
        self.url, self.port = found[1], int(found[2])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @property
    def engine(self):
        # Not before it has its own command line: until then its parent waits for it.
        children = psutil.Process(self.process.pid).children
        (child,) = wait_until(lambda: [each for each in children() if "-c" in each.cmdline()])
        return child

    def finish(self):
        self.log += self.process.stderr.read()
        return self.process.wait(60)

    def send(self, path, body=None, method=None, port=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", port or self.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        if self.key:
            headers.setdefault("authorization", f"Bearer {self.key}")
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, *arguments, **options):
        connection = self.send(*arguments, **options)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        is_json = response.getheader("content-type") == "application/json"
        return response.status, json.loads(text) if is_json else text

    def events(self, path, body):
        status, text = self.call(path, body | {"stream": True})
        *events, done, nothing = text.split("\n\n")
        assert (status, done, nothing) == (200, "data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def metrics(self):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        return {s.name.removeprefix("fastdeploy:"): s.value for f in families for s in f.samples}

    def is_idle(self):
        now = self.metrics()
        busy = now["num_requests_running"] + now["num_requests_waiting"]
        return busy == 0 and now["free_gpu_block_num"] == now["max_gpu_block_num"]


@contextmanager
def started(*flags, wait=True, **options):
    server = Server(*flags, **options)
    try:
        if wait:
            server.wait()
        yield server
    finally:
        server.process.kill()
        server.finish()
        server.process.stderr.close()
