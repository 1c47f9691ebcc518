"""The service's latency, alone and under load, on loopback. The service has a process of its own."""

import base64
import gc
import itertools
import json
import math
import multiprocessing
import random
import sqlite3
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from functools import cache
from pathlib import Path

import httpx
import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from service_demo import demo_service
from toy_ehr import FhirServer, Resource, Signer, hook_call

_RESOURCES, _CALLS, _CLIENTS = 1000, 40, 20
_COLD_NOTES, _WORDS_PER_NOTE = 300, 350
_MIN_LOAD_SECONDS, _MAX_LOAD_SECONDS = 10, 60
_SECONDS_BETWEEN_DISCOVERIES = 0.1
_CHANGING_ID = "changes-with-each-call"


def _grown(chart: list[Resource], patient: str) -> list[Resource]:
    """Another patient's copy of a chart, with its results, orders and notes repeated up to the benchmark's size."""
    chart = json.loads(json.dumps(chart).replace(f'"Patient/{chart[0]["id"]}"', f'"Patient/{patient}"'))
    chart[0]["id"] = patient
    repeated = [own for own in chart if own["resourceType"] not in ("Patient", "Encounter")]
    copies = [repeated[number % len(repeated)] | {"id": f"copy-{number}"} for number in range(_RESOURCES - len(chart))]
    result = next(own for own in repeated if own["resourceType"] == "Observation")
    return [*chart, *copies[1:], result | {"id": _CHANGING_ID}]


def _cold(chart: list[Resource], patient: str) -> list[Resource]:
    """A chart of notes that the service has never seen, which are made of the words of its own first note."""
    chart, draw = _grown(chart, patient)[: len(chart)], random.Random(patient)
    note = next(own for own in chart if own["resourceType"] == "DocumentReference")
    words = base64.b64decode(note["content"][0]["attachment"]["data"]).decode().split()
    for number in range(_COLD_NOTES):
        text = base64.b64encode(" ".join(draw.choices(words, k=_WORDS_PER_NOTE)).encode()).decode()
        content = [{"attachment": {"contentType": "text/plain", "data": text}}]
        chart.append(note | {"id": f"note-{number}", "content": content})
    return chart


@cache
def _own_client() -> httpx.Client:
    return httpx.Client(timeout=120, trust_env=False)


def _seconds_to_get(url: str, headers: dict[str, str]) -> float:
    client, started = _own_client(), time.perf_counter()
    client.get(url, headers=headers).raise_for_status()
    return time.perf_counter() - started


class _Ehr:
    """Calls the service, and counts the calls."""

    def __init__(self, client: httpx.Client, address: str, signer: Signer, server: FhirServer) -> None:
        self._client, self._url, self._signer, self._server = client, f"{address}/cds-services", signer, server
        self._charts = dict(zip(("forecast", "support"), server.charts.values(), strict=True))
        listed = client.get(self._url, headers=signer.headers(self._url)).json()["services"]
        self._templates = {one["id"]: one["prefetch"] for one in listed}
        self._numbers = itertools.count()
        self.statuses: list[int] = []
        # Timed in this process, discovery would also wait for the other clients' turns at the GIL.
        self._timer = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.discover()

    def discover(self) -> float:
        return self._timer.submit(_seconds_to_get, self._url, self._signer.headers(self._url)).result()

    def warm_calls(self, service: str, patient: str, *, is_changing: bool) -> Iterator[float]:
        """Send a prefetched chart once, and return an iterator that sends it again and yields the seconds."""
        self._server.charts[patient] = _grown(self._charts[service], patient)
        prefetch = {
            key: self._server.answer("/fhir/" + query.replace("{{context.patientId}}", patient), _RESOURCES)
            for key, query in self._templates[service].items()
        }
        body = json.dumps(hook_call(patient, prefetch=prefetch)).encode()

        def call() -> float:
            changed = f"new-{next(self._numbers)}" if is_changing else _CHANGING_ID
            content, started = body.replace(_CHANGING_ID.encode(), changed.encode()), time.perf_counter()
            answer = self._post(service, content)
            if answer.status_code == httpx.codes.SERVICE_UNAVAILABLE:
                return math.inf  # a refusal is no fast answer
            assert answer.raise_for_status().json()["cards"]
            return time.perf_counter() - started

        call()
        return iter(call, None)

    def add_cold_chart(self, patient: str) -> None:
        self._server.charts[patient] = _cold(self._charts["forecast"], patient)

    def cold_call(self, patient: str) -> str:
        """Have the service fetch a cold chart, try again until it is scored, and say how that went."""
        body, started = json.dumps(hook_call(patient, fhirServer=self._server.url)).encode(), time.perf_counter()
        for attempt in itertools.count(1):
            answer, seconds = self._post("forecast", body), time.perf_counter() - started
            if answer.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                assert answer.raise_for_status().json()["cards"]
                return f"scored after {seconds:.0f} s, at call {attempt}"
            if seconds > _MAX_LOAD_SECONDS:
                break
            time.sleep(1)
        return f"still being encoded after {seconds:.0f} s"

    def _post(self, service: str, content: bytes) -> httpx.Response:
        url = f"{self._url}/{service}"
        answer = self._client.post(url, content=content, headers=self._signer.headers(url))
        self.statuses.append(answer.status_code)
        return answer


def _one_at_a_time(ehr: _Ehr, *, is_changing: bool) -> None:
    for name in ("forecast", "support"):
        seconds = list(itertools.islice(ehr.warm_calls(name, "alone", is_changing=is_changing), _CALLS))
        median, slow = np.percentile(seconds, [50, 95], method="higher") * 1000
        print(f"  {name}, one call at a time: median {median:.0f} ms, 95% within {slow:.0f} ms (target: 250)")


def _under_load(ehr: _Ehr, *, is_changing: bool) -> None:
    """One client sends a cold chart. Each of the others calls for a patient of its own, without a pause."""
    names = itertools.islice(itertools.cycle(["support", "forecast"]), _CLIENTS - 1)
    clients = [ehr.warm_calls(name, f"client-{number}", is_changing=is_changing) for number, name in enumerate(names)]
    ehr.add_cold_chart(patient := f"cold-{is_changing}")
    is_over, discoveries = threading.Event(), []
    with ThreadPoolExecutor(_CLIENTS) as threads:
        warm = [threads.submit(list, itertools.takewhile(lambda _: not is_over.is_set(), calls)) for calls in clients]
        cold, started = threads.submit(ehr.cold_call, patient), time.perf_counter()
        try:
            while not cold.done() or time.perf_counter() < started + _MIN_LOAD_SECONDS:
                discoveries.append(ehr.discover())
                time.sleep(_SECONDS_BETWEEN_DISCOVERIES)
        finally:
            is_over.set()
    seconds = [one for client in warm for one in client.result()]
    print(f"  {_CLIENTS} clients, one with a cold chart of {_COLD_NOTES} notes, which was {cold.result()}:")
    print(f"    {len(seconds)} warm calls: median {np.median(seconds):.1f} s, slowest {max(seconds):.1f} s (target: 3)")
    median, slowest = np.percentile(discoveries, [50, 100]) * 1000
    print(f"    {len(discoveries)} discoveries: median {median:.0f} ms, slowest {slowest:.0f} ms (target: 100)")


def service() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        with (
            demo_service(Path(scratch)) as (address, signer, server),
            httpx.Client(timeout=120, trust_env=False) as client,
        ):
            gc.freeze()  # or this process would add its own pauses to the figures
            ehr = _Ehr(client, address, signer, server)
            for is_changing, chart in ((False, "unchanged since their last call"), (True, "changed for every call")):
                print(f"Service, warm charts of {_RESOURCES:,} prefetched resources, {chart}")
                _one_at_a_time(ehr, is_changing=is_changing)
                _under_load(ehr, is_changing=is_changing)
        with closing(sqlite3.connect(Path(scratch) / "audit.sqlite")) as store:
            statuses = [status for (status,) in store.execute("SELECT status FROM records")]
    print(f"Audit rows lost: {len(ehr.statuses) - len(statuses)} of {len(ehr.statuses):,} (target: 0)")
    assert sorted(statuses) == sorted(ehr.statuses)
