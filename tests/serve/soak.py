#!/usr/bin/env python3
"""Loads a server with good, slow, vanishing and malformed clients, and watches its memory.

It fails if a good client gets a wrong answer or a refusal, or if the memory
in the last third of the time is above that in the second.
"""

import argparse
import contextlib
import itertools
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
from servers import (
    DOUBLE,
    TOTAL,
    WIDEN,
    answer,
    binary_request,
    model_flags,
    serving,
    widen_request,
)

ALLOWED_GROWTH_MIB = 48
PAUSE_SECONDS = 0.02
done = threading.Event()


def rows(rng):
    return rng.random((1, 2 ** rng.integers(1, 17)), np.float32)


def good_http(server, rng):
    with server.connect() as connection:
        for _ in range(20):
            x = rows(rng)
            connection.sendall(b"".join(binary_request("double", x)))
            status, found = answer(connection)
            assert status == 200 and np.array_equal(found, 2 * x[0]), found


def good_sequence(server, rng):
    name, total = int(rng.integers(1, 2**62)), np.zeros((1, 2), np.float32)
    with triton.InferenceServerClient(server.grpc) as client:
        for step in range(20):
            x = rng.random((1, 2), np.float32)
            total += x
            inputs = [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)]
            ends = {"sequence_start": step == 0, "sequence_end": step == 19 and name % 2 == 0}
            result = client.infer("total", inputs, sequence_id=name, **ends)
            assert np.array_equal(result.as_numpy("y"), -total)


def slow(server, rng):
    request = b"".join(binary_request("double", rows(rng)))
    choices = [request[:30], request[: rng.integers(len(request))], widen_request(2 << 20)]
    with server.connect(choices[rng.integers(3)]):
        done.wait(rng.uniform(0, 8))


def vanishing(server, rng):
    request = b"".join(binary_request("double", rows(rng)))
    server.connect(request[: rng.choice([len(request), rng.integers(len(request))])]).close()


def malformed(server, rng):
    request = bytearray(b"".join(binary_request("double", rows(rng))))
    request[rng.integers(min(len(request), 300))] = rng.integers(256)
    with contextlib.suppress(OSError), server.connect(request) as connection:
        connection.settimeout(0.1)
        assert not connection.recv(12).startswith(b"HTTP/1.1 500")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    seconds = parser.parse_args().seconds
    kinds = [good_http] * 3 + [good_sequence] * 2 + [slow] * 16 + [vanishing, malformed] * 2

    def repeat(seed, kind):
        rng = np.random.default_rng(seed)
        for rounds in itertools.count():
            if done.wait(PAUSE_SECONDS):
                return Counter({kind.__name__: rounds})
            kind(server, rng)

    flags = ["--state=total:old=new", "--client-timeout=4", "--sequence-timeout=10"]
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(
            *model_flags(Path(folder), double=DOUBLE, total=TOTAL, widen=WIDEN), *flags
        ) as server,
        ThreadPoolExecutor(len(kinds)) as pool,
    ):
        clients, memory = [pool.submit(repeat, *it) for it in enumerate(kinds)], []
        while len(memory) < 60 and not any(it.done() for it in clients):
            time.sleep(seconds / 60)
            memory.append(server.resident_mib())
        done.set()
        print("rounds:", dict(sum((it.result() for it in clients), Counter())))
    peaks = [max(memory[start : start + 20]) for start in [0, 20, 40]]
    print("the most resident MiB in each third of the time:", peaks)
    assert peaks[2] <= peaks[1] + ALLOWED_GROWTH_MIB


if __name__ == "__main__":
    main()
