"""Sends saved requests to a completions server, with nothing but Python's standard library.

    python THIS_FILE [BASE_URL]

The key comes from OPENAI_API_KEY. The exit status is 1 if a request fails, or if the server is far from the reference.
"""

import json
import os
import sys
import threading
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

SAVED: dict[str, Any] = {}
SALT = uuid.uuid4().hex  # It keeps an earlier run's cached blocks out of this one.


def send(url: str, request: dict[str, Any], heard: list[Any]) -> None:
    body = request["body"] | ({"cache_salt": SALT} if "cache_salt" in request["body"] else {})
    asked = urllib.request.Request(f"{url}/{request['route']}", json.dumps(body).encode())
    asked.add_header("Content-Type", "application/json")
    if key := os.environ.get("OPENAI_API_KEY", "").strip():
        asked.add_unredirected_header("Authorization", f"Bearer {key}")
    with urllib.request.urlopen(asked, timeout=SAVED["timeout"]) as reply:
        lines = (line[5:] for line in reply if line.startswith(b"data:")) if body.get("stream") else [reply.read()]
        for line in (line for line in lines if line.strip() != b"[DONE]"):
            if "error" in (piece := json.loads(line)):
                raise ValueError(piece["error"])
            heard += piece["choices"]
            if 0 < request["cancelled_at"] <= len(heard):
                return


def steps_of(heard: list[Any]) -> list[tuple[int, dict[int, float]]]:
    """Returns each step's token and its list of the likeliest ones, in any of the layouts."""

    def token(entry: Any) -> int:
        name = entry.get("id", entry.get("token")) if isinstance(entry, dict) else entry
        return int(str(name).rpartition(":")[2])

    steps = []
    for logprobs in (each.get("logprobs") or {} for each in heard if not each.get("index")):
        for entry in logprobs.get("content") or ():
            steps.append((token(entry), {token(each): each["logprob"] for each in entry["top_logprobs"]}))
        for name, top in zip(logprobs.get("tokens", ()), logprobs.get("top_logprobs", ()), strict=True):
            steps.append((token(name), {token(each): value for each, value in top.items()}))
    return steps


def is_far(heard: list[Any], expected: dict[str, Any]) -> bool:
    steps, before = steps_of(heard), expected["tokens_before"]
    if [token for token, _ in steps[:-1][: len(before)]] != before:
        print(f"  It chose other tokens than before, so step {len(before) + 1} cannot be compared.")
        return False
    listed, gaps = steps[len(before)][1], []
    print(f"  Log-probabilities at step {len(before) + 1}, which may be {expected['tolerance']:.2g} apart:")
    for token, exact in expected["logprobs"]:
        found = listed.get(token, min(exact, *listed.values()))
        print(f"    token {token}: reference {exact:.3f}, server {'' if token in listed else 'at most '}{found:.3f}")
        gaps.append(abs(found - exact))
    return not all(gap <= expected["tolerance"] for gap in gaps)


def send_wave(url: str, number: int, wave: dict[str, Any]) -> bool:
    """Returns whether a fault showed."""
    heard: list[list[Any]] = [[] for _ in wave["requests"]]
    first_is_over = threading.Event()

    def serve(index: int) -> str:
        while index and len(heard[0]) < wave["requests"][index]["after"] and not first_is_over.is_set():
            time.sleep(0.005)
        try:
            send(url, wave["requests"][index], heard[index])
        except Exception as error:
            return ascii(error)
        finally:
            if not index:
                first_is_over.set()
        return ""

    with ThreadPoolExecutor(wave["at_once"] or len(heard)) as threads:
        failures = list(threads.map(serve, range(len(heard))))
    is_wrong = any(failures)
    for index, (request, answer, failure) in enumerate(zip(wave["requests"], heard, failures, strict=True), 1):
        parts = (each.get("text") or (each.get("message") or each.get("delta") or {}).get("content") for each in answer)
        text = "".join(filter(None, parts))
        print(f"wave {number}, request {index}: {f'FAILED: {failure}' if failure else ascii(text)}")
        if request["expected"] and not failure:
            is_wrong |= is_far(answer, request["expected"])
    return is_wrong


def main() -> int:
    url = (sys.argv[1] if sys.argv[1:] else SAVED["base_url"]).rstrip("/")
    print(f"Found on {SAVED['server']}: {SAVED['finding']}")
    return int(any(send_wave(url, number, wave) for number, wave in enumerate(SAVED["waves"], 1)))


if __name__ == "__main__":
    sys.exit(main())
