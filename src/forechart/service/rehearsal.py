"""A made-up chart, which a service scores once at start-up."""

import base64
from datetime import datetime, timedelta
from typing import Any

from forechart.models.model import Model
from forechart.sources.context import SourceContext
from forechart.sources.fhir import read_resources
from forechart.sources.fhir.documents import Entry
from forechart.study.data import Data
from forechart.timeline import Timeline, TimelineWriter

_ID = "rehearsal"


def made_up_chart(model: Model, now: datetime) -> tuple[Timeline, str, str | None]:
    """Return the timeline of a patient with a stay, a result and a note, with the ids of the patient and the stay."""
    earlier = (now - timedelta(days=1)).isoformat() + "Z"
    about = {"id": _ID, "subject": {"reference": f"Patient/{_ID}"}}
    text = base64.b64encode(b"Seen today with her partner. Pain is better.").decode()
    resources: dict[str, dict[str, Any]] = {
        "Patient": {"id": _ID, "gender": "female", "birthDate": f"{now.year - 40}-01-01"},
        "Encounter": {**about, "class": {"code": "IMP"}, "period": {"start": earlier}},
        "Observation": {
            **about,
            "code": {"coding": [{"system": "http://loinc.org", "code": "2951-2"}]},
            "effectiveDateTime": earlier,
            "issued": earlier,
            "valueQuantity": {"value": 140, "unit": "mmol/L"},
        },
        "DocumentReference": {
            **about,
            "type": {"text": "Progress"},
            "date": earlier,
            "content": [{"attachment": {"contentType": "text/plain", "data": text}}],
        },
    }
    entries = [Entry(_ID, 1, kind, {"resourceType": kind, **content}) for kind, content in resources.items()]
    writer, data = TimelineWriter(None), Data.model_validate({"format": "fhir", "path": ".", "timezone": "UTC"})
    read_resources(SourceContext(data, {}, writer), lambda: entries)
    return writer.finish(), _ID, _ID if model.task.stay_types else None
