"""Read charts into timelines. A chart that is opened again with the very same resources is not read twice."""

import hashlib
import marshal
import threading
from collections import OrderedDict

from forechart.sources.context import SourceContext
from forechart.sources.fhir import read_chart
from forechart.sources.fhir.documents import Entry
from forechart.study.data import Data
from forechart.timeline import Timeline, TimelineWriter

_MAX_BYTES_KEPT = 64 * 2**20  # of the charts, whose timelines are smaller
_MAX_CHARTS_KEPT = 200
_MARSHAL_VERSION = 2  # later ones write equal values differently, according to what else refers to them


class Timelines:
    """The timelines of the latest charts, by a digest of their content. Any thread may call it."""

    def __init__(self, data: Data) -> None:
        self._data = data
        self._latest: OrderedDict[bytes, tuple[Timeline, int]] = OrderedDict()  # each with its chart's size
        self._lock = threading.Lock()

    def read(self, chart: list[Entry]) -> Timeline:
        content = marshal.dumps([(entry.full_url, entry.content) for entry in chart], _MARSHAL_VERSION)
        digest = hashlib.sha256(content).digest()
        with self._lock:
            if digest in self._latest:
                self._latest.move_to_end(digest)
                return self._latest[digest][0]
        writer = TimelineWriter(None)
        read_chart(SourceContext(self._data, {}, writer), chart)
        timeline = writer.finish()
        with self._lock:
            self._latest[digest] = timeline, len(content)
            while len(self._latest) > _MAX_CHARTS_KEPT or self._bytes_kept() > _MAX_BYTES_KEPT:
                self._latest.popitem(last=False)
        return timeline

    def _bytes_kept(self) -> int:
        return sum(size for _, size in self._latest.values())
