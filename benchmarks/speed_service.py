"""The service's latency and its behaviour under concurrent calls, on loopback."""

import json
import sqlite3
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from forechart.service.chart import prefetch_templates
from service_demo import demo_service
from toy_ehr import Resource, hook_call

_CLIENTS, _CALLS = 20, 40


def _grown(chart: list[Resource], size: int) -> list[Resource]:
    """The chart's results, orders and notes, repeated until there are so many resources."""
    repeated = [own for own in chart if own["resourceType"] not in ("Patient", "Encounter")]
    return chart + [{**repeated[number % len(repeated)], "id": f"copy-{number}"} for number in range(size - len(chart))]


def service() -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        demo_service(Path(scratch)) as (address, signer, server),
        httpx.Client(timeout=120, trust_env=False) as client,
    ):
        bodies = {}
        for name, patient in zip(("forecast", "support"), server.charts, strict=True):
            server.charts[patient] = _grown(server.charts[patient], 1000)
            prefetch = {
                key: server.answer("/fhir/" + query.replace("{{context.patientId}}", patient), 1000)
                for key, query in prefetch_templates().items()
            }
            bodies[name] = json.dumps(hook_call(patient, prefetch=prefetch))

        def call(name: str) -> float:
            url = f"{address}/cds-services/{name}"
            headers, started = signer.headers(url), time.perf_counter()
            client.post(url, content=bodies[name], headers=headers).raise_for_status()
            return time.perf_counter() - started

        for name in bodies:
            median, slow = np.percentile([call(name) for _ in range(1 + _CALLS)][1:], [50, 95]) * 1000
            print(
                f"Service, {name}, 1,000 prefetched resources: median {median:.0f} ms, 95% {slow:.0f} ms (target: 500)"
            )
        with ThreadPoolExecutor(_CLIENTS) as threads:
            seconds = list(threads.map(call, [*bodies] * 2 * _CLIENTS))
        with closing(sqlite3.connect(Path(scratch) / "audit.sqlite")) as store:
            (scored,) = store.execute("SELECT count(scores) FROM records").fetchone()
        assert scored == len(seconds) + 2 * (1 + _CALLS)
        print(
            f"  {_CLIENTS} clients at once, {len(seconds)} calls: no error, no lost audit row; "
            f"slowest {max(seconds):.1f} s"
        )
