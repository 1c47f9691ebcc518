"""Deadlines, a full service, and notes that are encoded in the background. Events hold the slow steps, not clocks."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from starlette.requests import Request

from forechart.notes.cache import MemoryCache
from forechart.notes.config import EncoderConfig
from forechart.notes.encoder import TextEncoder
from forechart.notes.vectors import NoteVectors, cached_only
from forechart.service import encoding, scheduling
from forechart.service.audit import HUNG_UP, SHOWN
from forechart.service.encoding import BackgroundEncoder
from forechart.service.scheduling import FULL, STILL_ENCODING, TOO_SLOW
from forechart.service.source import ChartSource

PATIENCE = 30


class Gate:
    """Makes a method wait, whenever its arguments pass a test, until the gate is opened."""

    def __init__(self, monkeypatch, owner, name, applies=lambda *_: True):
        self.reached, self.opened, original = threading.Event(), threading.Event(), getattr(owner, name)

        def held(*arguments):
            if applies(*arguments):
                self.reached.set()
                assert self.opened.wait(PATIENCE)
            return original(*arguments)

        monkeypatch.setattr(owner, name, held)


def with_a_new_note(chart, text):
    attachment = {"contentType": "text/plain", "data": base64.b64encode(text.encode()).decode()}
    note = next(one for one in chart if one["resourceType"] == "DocumentReference")
    return [*chart, note | {"id": "new", "content": [{"attachment": attachment}]}]


def deadline_of(ehr, seconds):
    object.__setattr__(ehr.config.limits, "seconds", seconds)


def test_a_cold_chart_holds_up_nobody_and_is_warm_when_it_is_sent_again(ehr, ward_run, monkeypatch):
    ehr.start(ward_run.path / "models/vectors", {"limits": {"seconds": PATIENCE, "calls": 2}})
    warm, cold = ehr.chart("warm"), with_a_new_note(ehr.chart("cold"), "Fever overnight.")
    assert ehr.card(warm)
    gate, waiting = Gate(monkeypatch, TextEncoder, "encode"), ThreadPoolExecutor(1)
    first = waiting.submit(ehr.card, cold)
    assert gate.reached.wait(PATIENCE)
    assert ehr.card(warm)
    second = ehr.post(ehr.body(with_a_new_note(ehr.chart("colder"), "Febrile again.")))
    assert (second.status_code, second.headers["Retry-After"]) == (503, "5")  # slow charts have their one place
    gate.opened.set()
    assert first.result()
    assert ehr.card(with_a_new_note(ehr.chart("colder"), "Febrile again."))
    assert [record["status"] for record in ehr.records()] == [200, 200, 503, 200, 200]


def test_encoding_goes_on_after_the_deadline(ehr, ward_run, monkeypatch):
    ehr.start(ward_run.path / "models/vectors")
    cold, gate = with_a_new_note(ehr.chart(), "Rigors at dawn."), Gate(monkeypatch, TextEncoder, "encode")
    jobs, submit = [], BackgroundEncoder.submit
    monkeypatch.setattr(BackgroundEncoder, "submit", lambda *own: jobs.append(submit(*own)) or jobs[-1])
    deadline_of(ehr, 1)
    assert ehr.post(ehr.body(cold)).status_code == 503
    assert gate.reached.wait(PATIENCE)
    gate.opened.set()
    jobs[0].result(PATIENCE)
    deadline_of(ehr, PATIENCE)
    assert ehr.card(cold) and len(jobs) == 1
    assert ehr.records()[0]["result"] in (STILL_ENCODING, TOO_SLOW)


def test_a_call_that_times_out_or_hangs_up_has_shown_no_card(ehr, sensitive_model, monkeypatch):
    ehr.start(sensitive_model)
    gate = Gate(monkeypatch, ChartSource, "read")
    deadline_of(ehr, 0.5)
    assert ehr.post(ehr.body(ehr.chart())).status_code == 503
    gate.opened.set()
    deadline_of(ehr, PATIENCE)

    async def has_hung_up(_request):
        return True

    with monkeypatch.context() as patch:
        patch.setattr(Request, "is_disconnected", has_hung_up)
        ehr.card(ehr.chart())
    card = ehr.card(ehr.chart())
    ehr.stop()
    rows = [(record["patient"], record["result"], record["card"]) for record in ehr.records()]
    assert rows == [("p", TOO_SLOW, None), ("p", HUNG_UP, None), ("p", SHOWN, card["uuid"])]


@pytest.mark.parametrize(("calls", "status"), [(1, 503), (4, 200)])
def test_a_large_chart_has_its_own_thread_and_a_full_service_refuses(ehr, ward_run, monkeypatch, calls, status):
    ehr.start(ward_run.path / "models/events", {"limits": {"seconds": PATIENCE, "calls": calls}})
    small, large = ehr.chart("small"), ehr.chart("large")
    large += [large[2] | {"id": f"copy-{number}"} for number in range(50)]
    monkeypatch.setattr(scheduling, "_LARGE_CHART_RESOURCES", 50)
    gate = Gate(monkeypatch, ChartSource, "read", lambda _, call, __: call.context.patient_id == "large")
    first = ThreadPoolExecutor(1).submit(ehr.card, large)
    assert gate.reached.wait(PATIENCE)
    assert (ehr.post(ehr.body(small)).status_code, ehr.discover().status_code) == (status, 200)
    gate.opened.set()
    assert first.result()
    assert [record["result"] for record in ehr.records()] == [FULL if status == 503 else SHOWN, SHOWN]


def test_the_shortest_job_goes_first_the_queue_is_bounded_and_the_vectors_are_the_same(encoder, monkeypatch):
    vectors, direct = (NoteVectors.load(EncoderConfig(source=encoder, precision="float32"), None) for _ in range(2))
    history = [f"Day {number} of fever. " * (1 + number % 7) for number in range(60)]
    expected, finished = direct(history), []
    monkeypatch.setattr("forechart.notes.vectors._TOKENS_PER_WARMING_STEP", 10)
    monkeypatch.setattr(encoding, "_MAX_QUEUED_CHARTS", 2)
    gate, background = Gate(monkeypatch, TextEncoder, "encode"), BackgroundEncoder()
    long = background.submit(vectors, "long", history)
    assert gate.reached.wait(PATIENCE)
    short = background.submit(vectors, "short", ["No pain."])
    assert (background.submit(vectors, "long", history), background.submit(vectors, "third", ["Well."])) == (long, None)
    short.add_done_callback(lambda _: finished.append(long.done()))
    gate.opened.set()
    long.result(PATIENCE)
    with cached_only():
        assert all(np.array_equal(a.vectors, b.vectors) for a, b in zip(vectors(history), expected, strict=True))
    assert finished == [False]


def test_the_cache_in_memory_forgets_what_was_used_longest_ago():
    cache, note = MemoryCache(max_bytes=25_000), (bytes(10_000), b"")
    cache.write({b"a": note, b"b": note})
    cache.read([b"a"])
    cache.write({b"c": note})
    assert list(cache.read([b"a", b"b", b"c"])) == [b"a", b"c"]
