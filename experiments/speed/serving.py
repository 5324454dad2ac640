"""The server's speed under sixteen clients, and its memory under two thousand mixed requests.

It starts `loopjax serve` on loopback, and sends nothing anywhere else.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

import loopjax

CLIENTS, NEW_TOKENS, LENGTH, ROUNDS = 16, 64, 128, 5
PROMPTS = [f"{n + 2} things to know about the sea are" for n in range(CLIENTS)]
STAGES, IN_A_STAGE = 8, 250


@contextlib.contextmanager
def serving(model: str) -> Iterator[tuple[int, psutil.Process]]:
    command = [sys.executable, "-m", "loopjax", "serve", model, "--port=0"]
    command += [f"--batch-size={CLIENTS}", f"--max-length={LENGTH}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ports = (re.search(r"127\.0\.0\.1:(\d+)", line) for line in process.stderr or ())
            yield int(next(filter(None, ports))[1]), psutil.Process(process.pid)
        finally:
            process.kill()


def post(port: int, body: dict[str, Any] | bytes, leaves: bool = False) -> tuple[int, bytes]:
    data = body if isinstance(body, bytes) else json.dumps(body)
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as link:
        link.request("POST", "/v1/completions", data, {"Content-Type": "application/json"})
        if leaves:
            time.sleep(0.2)
            return 0, b""
        response = link.getresponse()
        return response.status, response.read()


def completed(port: int, prompt: str) -> tuple[str, int]:
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0}
    reply = json.loads(post(port, body)[1])
    return reply["choices"][0]["text"], reply["usage"]["completion_tokens"]


def compare_speed(name: str, port: int, pool: ThreadPoolExecutor) -> None:
    model, offline, served = loopjax.load(name), [], []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        texts = loopjax.generate(model, PROMPTS, NEW_TOKENS, batch_size=CLIENTS)
        middle = time.perf_counter()
        replies = list(pool.map(completed, [port] * CLIENTS, PROMPTS))
        offline.append(middle - start)
        served.append(time.perf_counter() - middle)
    tokens = sum(count for _, count in replies)
    shares = [alone / ours for alone, ours in zip(offline[1:], served[1:], strict=True)]
    print(
        f"tokens/s: offline {tokens / statistics.median(offline[1:]):.0f}, served "
        f"{tokens / statistics.median(served[1:]):.0f}; the share is "
        f"{statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
    )
    alone = [completed(port, prompt)[0] for prompt in PROMPTS]
    same = sum(a == b == c for (a, _), b, c in zip(replies, alone, texts, strict=True))
    print(f"{same} of {CLIENTS} outputs are the same together, alone and offline")


def mixed_request(port: int, seed: int) -> int:
    rng = random.Random(seed)
    body: dict[str, Any] = {"prompt": "the sea " * rng.randint(1, 20), "seed": seed}
    body |= {"max_tokens": rng.randint(1, 4), "stream": rng.random() < 0.5}
    kinds: list[dict[str, Any] | bytes] = [
        body,
        body | {"loops": 1, "temperature": 0},
        body | {"logprobs": 2, "echo": True},
        body | {"stop": ["."], "top_p": 0.9},
        body | {"frequency_penalty": 1},
        body | {"prompt": "far too long " * 1000},
        rng.randbytes(200),
    ]
    if rng.random() < 0.2:
        return post(port, body | {"max_tokens": NEW_TOKENS}, leaves=True)[0]
    return post(port, rng.choice(kinds))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    name = parser.parse_args().model
    with serving(name) as (port, process), ThreadPoolExecutor(CLIENTS) as pool:
        compare_speed(name, port, pool)
        for stage in range(STAGES):
            seeds = range(stage * IN_A_STAGE, (stage + 1) * IN_A_STAGE)
            statuses = Counter(pool.map(mixed_request, [port] * IN_A_STAGE, seeds))
            counts = ", ".join(f"{n} {status or 'left'}" for status, n in sorted(statuses.items()))
            print(f"{seeds.stop}: {process.memory_info().rss / 1e6:,.0f} MB; {counts}", flush=True)
        print(f"It still answers: {completed(port, PROMPTS[0])[0]!r:.40}")


if __name__ == "__main__":
    main()
