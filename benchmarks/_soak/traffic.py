"""The soak's clients, which check every answer and note who gave it."""

import random
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException

from benchmarks._soak.service import CASES

_TIMEOUT_S = 30


@dataclass(frozen=True)
class Answer:
    time_s: float
    port: int
    """The client's end of the connection."""


@dataclass(frozen=True)
class Failure:
    start_s: float
    end_s: float
    port: int
    reason: str


class Traffic:
    """`expected` holds the bare engines' answer to each case. Many threads may send at once."""

    def __init__(self, address, expected):
        self._address, self._expected = address, expected
        self.answers = defaultdict(list)
        """By the worker's process ID."""
        self.ages = {}
        self.failures = []
        self.changed_cases = []

    def send(self, seed, rate_hz, stop):
        choices = random.Random(seed)
        while not stop.wait(choices.expovariate(rate_hz)):
            self.request(choices.randrange(CASES))

    def request(self, case):
        start_s, port = time.monotonic(), 0
        try:
            with closing(HTTPConnection(*self._address, timeout=_TIMEOUT_S)) as connection:
                connection.connect()
                port = connection.sock.getsockname()[1]
                connection.request("GET", f"/{case}", headers={"Connection": "close"})
                response = connection.getresponse()
                body = response.read()
            if response.status != 200:
                raise HTTPException(f"status {response.status}")
        except (OSError, HTTPException) as error:
            self.failures.append(Failure(start_s, time.monotonic(), port, repr(error)))
            return
        pid, age = map(int, response.headers["Worker"].split())
        self.ages[pid] = age
        self.answers[pid].append(Answer(time.monotonic(), port))
        if body != self._expected[case]:
            self.changed_cases.append(case)
