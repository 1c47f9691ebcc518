"""Gathering a chart from a strict FHIR server on 127.0.0.1. No model is needed for that."""

import asyncio
import base64
import time
from dataclasses import replace

import pytest

from forechart.service.chart import ChartFetcher, prefetch_templates
from forechart.service.config import Client, Limits
from forechart.service.fhir_client import FhirSession, http_client
from forechart.service.fhir_settings import FhirSettings
from forechart.service.linked_notes import LinkedNotes
from forechart.service.protocol import Call, Refusal
from forechart.service.searches import searches_for
from forechart.sources.fhir.attachments import note_text
from toy_ehr import ISSUER, FhirServer, hook_call
from toy_fhir_server import STRICT, with_linked_notes, with_referenced_medications

TEXT = "Fell <twice> at {home}.\nNo pain."
ABOUT = {"subject": {"reference": "Patient/p"}}


def encoded(text, charset="utf-8"):
    return base64.b64encode(text.encode(charset)).decode()


def chart_with(labs=3, notes=2):
    def observation(name, *categories):
        category = [{"coding": [{"code": code}]} for code in categories]
        return {"resourceType": "Observation", "id": name, "category": category, **ABOUT}

    note = {"resourceType": "DocumentReference", "content": [{"attachment": {"data": encoded(TEXT)}}], **ABOUT}
    order = {"resourceType": "MedicationRequest", "medicationCodeableConcept": {"text": "saline"}, **ABOUT}
    return [
        {"resourceType": "Patient", "id": "p"},
        *(observation(f"lab-{number}", "laboratory") for number in range(labs)),
        observation("pain", "vital-signs", "survey"),
        *(order | {"id": intent, "intent": intent} for intent in ("order", "plan", "instance-order")),
        *(note | {"id": f"note-{number}"} for number in range(notes)),
    ]


class Site:
    """A server, and a service's side of the conversation with it."""

    def __init__(self, server, runner):
        self.server, self.runner, self.http = server, runner, http_client()
        self.client = Client.model_construct(issuer=ISSUER, fhir_servers=(server.url,))

    def holds(self, chart, fhir=None, **behaviour):
        self.server.charts, self.server.behaviour = {"p": chart}, replace(STRICT, **behaviour)
        self.settings = FhirSettings.model_validate(fhir or {})
        self.notes = LinkedNotes(self.settings, lambda _: True)
        return self

    def fetch(self, seconds=20, megabytes=50, **more):
        async def fetch():
            session = FhirSession(call, self.client, Limits(chart_megabytes=megabytes), self.http, 8)
            fetcher = ChartFetcher(call, session, self.settings, 200, asyncio.get_running_loop().time() + seconds)
            return await fetcher.fetch(searches_for(None, self.settings), self.notes, ISSUER)

        call = Call.model_validate(hook_call("p", **{"fhirServer": self.server.url, **more}))
        self.server.log.clear()
        return self.runner.run(fetch())

    def ids(self, **more):
        return sorted(entry.id for entry in self.fetch(**more).resources)

    def texts(self, **more):
        return [note_text(entry.parsed()) for entry in self.fetch(**more).resources if "content" in entry.content]

    def statuses(self, resource_type):
        return [status for path, status in self.server.log if path.startswith(resource_type)]

    def prefetch(self):
        queries = prefetch_templates(searches_for(None, self.settings)).items()
        return {
            key: self.server.answer("/fhir/" + query.replace("{{context.patientId}}", "p")) for key, query in queries
        }


@pytest.fixture(scope="module")
def site():
    with FhirServer({}) as server, asyncio.Runner() as runner:
        site = Site(server, runner)
        yield site
        runner.run(site.http.aclose())


def ids_of(chart):
    return sorted(resource["id"] for resource in chart)


def test_the_default_searches_get_each_resource_once_in_few_pages_and_connections(site):
    chart, connections = chart_with(labs=120), site.server.connections
    assert site.holds(chart).ids() == site.ids() == ids_of(chart)
    assert {status for _, status in site.server.log} == {200}
    assert len(site.statuses("Observation?patient=p&category=laboratory")) == 3  # of 50, and not 6 of 20
    assert site.server.connections - connections <= 8


def test_searches_can_be_set(site):
    searches = {"Observation": ["category=survey", "category=vital-signs"], "MedicationRequest": "intent=plan"}
    assert site.holds(chart_with(), {"searches": searches | {"DocumentReference": []}}).ids() == ["p", "pain", "plan"]
    with pytest.raises(Refusal, match="answered 400 for observations"):
        site.holds(chart_with(), {"searches": {"Observation": ""}}).fetch()
    with pytest.raises(Refusal, match="answered 404 for imaging"):
        site.holds(chart_with(), {"searches": {"ImagingStudy": ""}}).fetch()


@pytest.mark.parametrize(("refuses", "reads"), [((), 0), (("_include", "_count"), 1)])
def test_a_referenced_medication_is_included_or_read_once(site, refuses, reads):
    chart = with_referenced_medications(chart_with())
    assert site.holds(chart, refuses=refuses).ids() == ids_of(chart)
    assert len(site.statuses("Medication/")) == reads


def test_only_what_prefetch_lacks_is_fetched(site):
    chart = chart_with(labs=60)
    prefetch = site.holds(chart).prefetch()  # whose labs have a next page
    prefetch |= {"medications": {"resourceType": "OperationOutcome"}, "conditions": None}
    prefetch["documents"]["entry"].pop()
    del prefetch["procedures"]
    assert site.ids(prefetch=prefetch) == ids_of(chart)
    asked = sorted(path.partition("?")[0] for path, _ in site.server.log)
    assert asked == ["DocumentReference", "MedicationRequest", "Observation", "Procedure"]


def test_all_observations_may_be_prefetched_under_one_key(site):
    chart = chart_with()
    prefetch = {key: part for key, part in site.holds(chart).prefetch().items() if "observations" not in key}
    found = [{"resource": one} for one in chart if one["resourceType"] == "Observation"]
    prefetch["observations"] = {"resourceType": "Bundle", "total": len(found), "entry": found}
    assert site.ids(prefetch=prefetch, fhirServer=None) == ids_of(chart)
    found.pop()
    with pytest.raises(Refusal, match="fewer observations"):
        site.fetch(prefetch=prefetch, fhirServer=None)
    assert site.ids(prefetch=prefetch) == ids_of(chart)


def test_suppressed_results_are_refused_unless_the_site_accepts_them(site):
    for accepted in (False, ["Condition"]):
        with pytest.raises(Refusal, match=r'accept_suppressed = \["Procedure"\]'):
            site.holds(chart_with(), {"accept_suppressed": accepted}, suppresses=("Procedure",)).fetch()
    for accepted in (True, ["Procedure"]):
        site.holds(chart_with(), {"accept_suppressed": accepted}, suppresses=("Procedure",))
        assert site.fetch().suppressed_types == ["Procedure"]


@pytest.mark.parametrize("code", ["suppressed", "forbidden"])
def test_withheld_results_may_be_counted_in_the_total(site, code):
    prefetch = site.holds(chart_with()).prefetch()
    warning = {"resourceType": "OperationOutcome", "issue": [{"severity": "warning", "code": code}]}
    prefetch["procedures"] |= {"total": 2, "entry": [{"resource": warning}]}
    with pytest.raises(Refusal, match="accept_suppressed"):
        site.fetch(prefetch=prefetch, fhirServer=None)
    site.holds(chart_with(), {"accept_suppressed": True})
    assert site.fetch(prefetch=prefetch, fhirServer=None).suppressed_types == ["Procedure"]


@pytest.mark.parametrize(("status", "is_date"), [(429, False), (503, True)])
def test_a_busy_server_is_waited_for_but_not_beyond_the_deadline(site, status, is_date):
    def is_busy_for(seconds):
        busy = {"busy_at": (site.server.requests + 1,), "busy_status": status, "retry_after_is_a_date": is_date}
        return site.holds(chart_with(), retry_after=seconds, **busy)

    started = time.monotonic()
    assert is_busy_for(1 + is_date).ids() == ids_of(chart_with())  # a date is rounded to its second
    assert time.monotonic() - started >= 0.9
    with pytest.raises(Refusal, match=f"answered {status}, and there is no time"):
        is_busy_for(60).fetch()


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("link", ["Binary/{}", "SERVER/Binary/{}", "Binary/{}/_history/2"])
def test_linked_notes_are_read_as_inline_ones(site, link, raw):
    formats = ("text/plain", "text/html", "text/rtf", "application/pdf")
    chart = with_linked_notes(chart_with(notes=4), formats, link.replace("SERVER", site.server.url))
    token = {"fhirAuthorization": {"access_token": "secret"}}
    assert site.holds(chart, raw_binaries=raw, token="secret").texts(**token) == [TEXT, TEXT, TEXT, ""]
    assert len(site.statuses("Binary")) == 3
    assert site.fetch(**token).unread_notes == ["note"]


@pytest.mark.parametrize(("raw", "text"), [(False, ""), (True, ""), (True, "%PDF-1.4")])
def test_a_link_that_gives_no_text_is_an_unread_note(site, raw, text):
    *chart, note, binary = with_linked_notes(chart_with(notes=1))
    bare = note | {"id": "bare", "content": [{"attachment": {"contentType": "text/plain"}}]}
    site.holds([*chart, note, bare, binary | {"data": encoded(text)}], raw_binaries=raw)
    assert site.fetch().unread_notes == ["note", "note"]


def test_the_best_format_that_the_server_has_is_fetched_in_its_own_charset(site):
    links = [("application/pdf", "a"), ("text/rtf", "b"), ("text/html", "c"), ("text/plain", "absent")]
    content = [{"attachment": {"contentType": kind, "url": f"Binary/{name}"}} for kind, name in links]
    binary = {"resourceType": "Binary", "id": "c", "contentType": "text/html; charset=windows-1252"}
    *chart, note = chart_with(notes=1)
    chart += [note | {"content": content}, binary | {"data": encoded("<p>Café</p>", "cp1252")}]
    assert site.holds(chart, raw_binaries=True).texts() == ["Café"]
    assert site.statuses("Binary") == [404, 200]


def test_a_link_or_its_redirect_never_takes_the_token_elsewhere(site, monkeypatch):
    with FhirServer({"p": with_linked_notes(chart_with())}) as elsewhere:
        for link in (elsewhere.url + "/Binary/{}", "../Binary/{}", "Patient/{}"):
            with pytest.raises(Refusal, match=r"leads away|not to a Binary"):
                site.holds(with_linked_notes(chart_with(), link=link)).fetch()
        redirect = (302, b"", {"Location": f"{elsewhere.url}/Binary/note-0"})
        monkeypatch.setattr(site.server, "interfere", lambda page: redirect if "data" in page else (200, page, {}))
        with pytest.raises(Refusal, match="leads away"):
            site.holds(with_linked_notes(chart_with())).fetch()
        assert elsewhere.requests == 0


def test_a_missing_or_oversized_binary_is_refused_also_from_memory(site):
    *chart, binary = with_linked_notes(chart_with(notes=1), link="Binary/{}/_history/1")
    with pytest.raises(Refusal, match="answered 404 for a note"):
        site.holds(chart).fetch()
    site.holds([*chart, binary | {"data": encoded("x" * 2**17)}])
    for _ in range(2):
        with pytest.raises(Refusal, match="too large"):
            site.fetch(megabytes=0.1)
        site.fetch()


@pytest.mark.parametrize(("etags", "second"), [(False, 200), (True, 304)])
def test_a_note_that_changes_behind_its_link_is_never_stale(site, etags, second):
    chart = with_linked_notes(chart_with(notes=1))
    assert site.holds(chart, etags=etags).texts() == site.texts() == [TEXT]
    assert site.statuses("Binary") == [second]
    chart[-1]["data"] = encoded("Amended.")
    assert site.texts() == ["Amended."]


@pytest.mark.parametrize(("link", "fhir"), [("Binary/{}/_history/1", {}), ("Binary/{}", {"reuse_notes_for": "1h"})])
def test_a_copy_is_reused_only_for_its_own_user_and_an_unchanged_note(site, link, fhir):
    chart = with_linked_notes(chart_with(notes=1), link=link)
    assert site.holds(chart, fhir).texts() == site.texts() == [TEXT]
    assert site.statuses("Binary") == []
    site.fetch(user="Practitioner/2")
    assert site.statuses("Binary") == [200]
    chart[-2]["docStatus"], chart[-1]["data"] = "amended", encoded("Amended.")
    assert site.texts() == ["Amended."]


def test_300_notes_that_take_too_long_are_ready_for_the_next_call(site):
    chart = with_linked_notes(chart_with(notes=300))
    prefetch = site.holds(chart, seconds_per_binary=0.03, max_page_size=300).prefetch()
    prefetch["documents"] = site.server.answer("/fhir/DocumentReference?patient=p", 300)
    with pytest.raises(Refusal, match="too slow"):
        site.fetch(seconds=0.8, prefetch=prefetch)

    async def background_work():
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    site.runner.run(background_work())
    assert site.texts(prefetch=prefetch) == [TEXT] * 300
    assert site.server.log == []
    chart[-1]["data"], site.server.behaviour = encoded("Amended."), STRICT
    assert site.texts(prefetch=prefetch).count("Amended.") == 1  # only the retry does without asking


def test_a_web_page_in_place_of_a_plain_note_is_not_its_text(site):
    chart = with_linked_notes(chart_with(notes=1))
    chart[-1] |= {"contentType": "text/html", "data": encoded("<p>Please log in.</p>")}
    with pytest.raises(Refusal, match="web page"):
        site.holds(chart, raw_binaries=True).fetch()
