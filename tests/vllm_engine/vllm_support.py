import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress

import vllm
from contract import Contract

from rollout.vllm_plugin import NEWEST, release

# The cache holds few more tokens than one longest request, so the long tests preempt.
ENGINE = {
    "dtype": "float32",
    "enforce_eager": True,
    "max_model_len": 1024,
    "block_size": 32,
    "num_gpu_blocks_override": 36,
    "max_num_seqs": 32,
    "enable_prefix_caching": True,
    "compilation_config": {"custom_ops": ["none"]},
}
# Short steps cut prompts into chunks, where the release can take that.
ENGINE |= {"max_num_batched_tokens": 100} if release(vllm.__version__) == NEWEST else {"enable_chunked_prefill": False}
INTERPRETED = bool(os.getenv("TRITON_INTERPRET"))  # a GPU build on a CPU, at a few tokens a second
FLAGS = ["--enable-scale-out", "--logprobs-mode", "processed_logprobs", "--max-logprobs", "-1"]


class VllmContract(Contract):
    draws, long = (200, 40) if INTERPRETED else (600, 200)


class Server:
    def __init__(self, folder, flags=FLAGS, port=0, **environment):
        with socket.create_server(("127.0.0.1", port)) as free:
            self.port = port = free.getsockname()[1]
        self.url, self._environment = f"http://127.0.0.1:{port}", {"VLLM_SERVER_DEV_MODE": "1", **environment}
        self._command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", folder, *flags]
        self._command += ["--host", "127.0.0.1", "--port", str(port), "--disable-uvicorn-access-log"]
        for name, value in ENGINE.items():
            name = f"no_{name}" if value is False else name
            text = [] if isinstance(value, bool) else [value if isinstance(value, str) else json.dumps(value)]
            self._command += [f"--{name.replace('_', '-')}", *text]

    def __enter__(self):
        self._process = subprocess.Popen(self._command, env=os.environ | self._environment, start_new_session=True)
        while self._process.poll() is None:
            with suppress(OSError):
                urllib.request.urlopen(f"{self.url}/health").close()
                return self
            time.sleep(0.5)
        raise RuntimeError("the server did not start")

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self._process.wait()

    def signal(self, number):
        os.killpg(self._process.pid, number)

    def post(self, path, body):
        request = urllib.request.Request(
            self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def metric(self, name):
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))
