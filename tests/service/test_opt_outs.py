"""A list of opt-outs that cannot be trusted lets no card through."""

import os

import pytest

import forechart
from forechart.service import opt_outs
from forechart.service.opt_outs import OPTED_OUT, UNTRUSTED_LIST, OptOuts


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    os.utime(path, (0, 0))  # long ago, so that nothing waits for it to settle
    return path


def result(listed, patient, *identifiers):
    return (listed.reason_to_withhold(patient, identifiers) or [None])[0]


@pytest.mark.parametrize(
    "content",
    [
        "00123\n00456",
        "\ufeff00123\r\n\r\n 00456 \r\n",
        "00123\r00456\r",
        "00123\r\n00456\r\n".encode("utf-16"),
        "00123, 00456\n",
        "# Asked at the desk\nPatient/00123  # on Monday\nhttps://ehr.example.org/fhir/Patient/00456/_history/2\n",
        '="00123"\n\'00456\n',
        'Opt-outs as of 1/2/2024\n\nMRN;Patient ID;Name;Date\n00789;00123;"Müller; Jo";1/2/2024\n7;00456;Li;\n'.encode(
            "cp1252"
        ),
        "subject_id\n00123\nsubject_id\n00456\n",
    ],
)
def test_a_list_as_people_save_it(content, tmp_path):
    listed = OptOuts(saved(tmp_path / "list.txt", content))
    assert [result(listed, patient) for patient in ("00123", "00456", "00789")] == [OPTED_OUT, OPTED_OUT, None]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1.23E+11\n", "scientific notation"),
        ("patient_id;x\n1,23E+11;\n", "scientific notation"),
        ("1E+11\n", "scientific notation"),
        ("patient_id\nb1\n1.23E+11\n", r"list\.txt has ids that are in scientific notation: 1 of 2\. .* entry 2\."),
        ("a\n12-Mar\n", "dates"),
        ("3/12/2024\n", "dates"),
        ("2024-03-12 00:00:00\n", "dates"),
        ("a\n#REF!\n", "error values"),
        ("a\nNULL\n", "not FHIR ids"),
        ("Jo Smith\n", "not FHIR ids"),
        ("MRN\n123\n", "no column patient_id"),
        ("name,patient_id\nJo,\n", "rows with no id"),
        ("name,patient_id\nSmith, Jo,123\n", "more cells"),
        ("patient_id\n1,234,567\n", "more cells"),
        ("id,mrn\n1,00789\n2,00790\n", "only numbers the rows"),
        ('name,patient_id\nJo,1\n"Li', "cut short"),
        ("1001\n1002\n1003\n10", "cut short"),
        ("1001\n\0\0\0", "damaged"),
        (b"PK\x03\x04\x14\0\0\0", "not a text file"),
        (None, "cannot be read"),
    ],
)
def test_a_spoilt_list_stops_the_start_and_every_card(content, cause, tmp_path):
    running = OptOuts(path := saved(tmp_path / "list.txt", "patient_id\n"))
    assert result(running, "anyone") is None
    path.unlink() if content is None else saved(path, content)
    assert result(running, "anyone") == UNTRUSTED_LIST
    with pytest.raises(forechart.InputError, match=cause):
        OptOuts(path)
    saved(path, "someone\n")
    assert result(running, "anyone") is None


@pytest.mark.parametrize(
    ("content", "doubtful", "clear"),
    [
        ("123", ["00123"], ["456"]),
        ("123", ["00456"], ["10456"]),
        ("00123", ["123"], ["00456"]),
        ("EABC.3", ["eAbC.3"], ["eAbD.3"]),
        ("123456789012345000", ["123456789012345678"], ["123456789012346678"]),
        ("5550001", ["eAbC.3"], ["12724066"]),
        ("MRN-5550001", ["12724066"], ["MRN-5550002"]),
        ("5550001\neAbC.3", ["12724066", "005550001"], ["12724066", "005550002"]),
    ],
)
def test_a_patient_who_may_be_listed_under_another_id_gets_no_card(content, doubtful, clear, tmp_path):
    listed = OptOuts(saved(tmp_path / "list.txt", content + "\n"))
    assert (result(listed, *doubtful), result(listed, *clear)) == (UNTRUSTED_LIST, None)


def test_a_list_that_is_cut_short_loses_nobody(tmp_path, monkeypatch):
    listed = OptOuts(path := saved(tmp_path / "list.txt", "ann\nbeth\ncleo\n"))
    saved(path, "ann\nbe")
    assert result(listed, "dee") == UNTRUSTED_LIST
    saved(path, "ann\nbeth\n")
    assert (result(listed, "cleo"), result(listed, "dee")) == (OPTED_OUT, None)
    monkeypatch.setattr(opt_outs, "_RETAINED_SECONDS", 0)
    saved(path, "ann\n")
    assert result(listed, "beth") is None
    monkeypatch.setattr(opt_outs.time, "sleep", lambda _: path.write_text("ann\ndee\neve\n"))
    monkeypatch.setattr(opt_outs, "_SETTLING_SECONDS", 60)
    path.write_text("ann\ndee\n")
    assert "being written" in listed.reason_to_withhold("eve")[1]


def test_an_empty_file_lists_nobody_but_never_replaces_a_list(tmp_path, monkeypatch):
    monkeypatch.setattr(opt_outs, "_RETAINED_SECONDS", 0)
    listed = OptOuts(path := saved(tmp_path / "list.txt", ""))
    assert result(listed, "ann") is None
    saved(path, "ann\n")
    assert result(listed, "ann") == OPTED_OUT
    saved(path, "\ufeff\r\n")
    assert result(listed, "ann") == OPTED_OUT
    with pytest.raises(forechart.InputError, match="is empty"):
        OptOuts(path, had_opt_outs=True)


def test_a_list_that_did_not_shrink_holds_at_once(tmp_path):
    listed = OptOuts(path := saved(tmp_path / "list.txt", "ann\n"))
    saved(path, "beth\n")
    assert (result(listed, "ann"), result(listed, "beth")) == (None, OPTED_OUT)


def test_an_opt_out_withdraws_a_standing_card_and_a_record_number_counts(ehr, sensitive_model):
    path = saved(ehr.folder / "list.txt", "patient_id\n")
    ehr.start(sensitive_model, opt_outs="list.txt")
    assert ehr.card(ehr.chart("ann"))
    saved(path, "patient_id\nann\n5550001\nmerged\n")
    charts = [
        ehr.chart("ann"),
        ehr.chart("beth", identifier=[{"value": "5550001"}]),
        ehr.chart("cleo", link=[{"other": {"reference": "Patient/merged"}, "type": "seealso"}]),
        ehr.chart("dee"),
    ]
    assert [bool(ehr.card(chart)) for chart in charts] == [False, False, False, True]
    assert [(record["result"], record["scores"]) for record in ehr.records()[1:4]] == [
        (OPTED_OUT, None),
        *[(UNTRUSTED_LIST, None)] * 2,
    ]


def test_a_line_that_may_be_one_id_with_separators_or_several_counts_as_both(tmp_path):
    listed = OptOuts(saved(tmp_path / "list.txt", "123,456\n"))
    assert [result(listed, patient) for patient in ("123456", "123", "456", "789")] == [*[OPTED_OUT] * 3, None]
