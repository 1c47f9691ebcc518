import numpy as np
import polars as pl
import pytest
from scipy import sparse

from fhir_resources import PATIENT, SNOMED, at, concept, resource, write_export
from forechart.results.leaks.decisive import uneven_erasures
from forechart.timeline import Cohort
from support import read


@pytest.mark.parametrize(("refuted", "findings"), [(range(1, 60, 2), 1), (range(30), 0)])
def test_undated_refutations_are_a_finding_if_they_go_with_the_outcome(tmp_path, refuted, findings):
    condition = {"code": concept(SNOMED, "1"), "recordedDate": at(1, 9), "verificationStatus": concept("", "refuted")}
    conditions = [resource("Condition", str(n), subject={"reference": f"Patient/{n}"}, **condition) for n in refuted]
    timeline = read(write_export(tmp_path, PATIENT, *conditions), "fhir")
    subjects = pl.DataFrame({"subject_id": [str(n) for n in range(60)]})
    is_even = sparse.csr_array((np.arange(60) % 2 == 0).astype(np.int8)[:, None])
    found = uneven_erasures(timeline.erased, Cohort(subjects, subjects, is_even, ("outcome",), ("all",)))
    assert ["less often" in finding.finding for finding in found] == [True] * findings
