"""Every public name has a numpydoc docstring, whose example runs."""

import contextlib
import doctest
import inspect
import re
from datetime import datetime

import numpy as np
import polars as pl
import pytest
import tomli_w

import forechart
from forechart.synthetic.hospital import simulate_hospital
from support import small_mihst


@pytest.fixture(scope="module")
def project(tmp_path_factory, encoder):
    """The folder that the examples assume: `hospital`, `study.toml` and `runs/first`."""
    folder = tmp_path_factory.mktemp("examples")
    simulate_hospital(folder / "hospital", patients=60, seed=0)
    study = {
        "data": {"format": "mimic3", "path": "hospital", "synthetic": True},
        "task": {"kind": "stay_codes", "top_codes": 3, "cutoffs": ["2d"]},
        "models": {"trees": {"family": "haim", "inputs": ["events"]}, "mihst": small_mihst(encoder, epochs=1)},
        "evaluation": {"resamples": 0},
    }
    (folder / "study.toml").write_text(tomli_w.dumps(study))
    forechart.run(folder / "study.toml", folder / "runs/first")
    return folder


@pytest.mark.parametrize("name", forechart.__all__)
def test_a_public_name_is_documented_and_its_examples_run(name, project):
    public = getattr(forechart, name)
    assert re.search(r"Examples\n *--------\n", public.__doc__)
    if inspect.isfunction(public):
        listed = re.findall(r"^(\w+(?:, \w+)*)(?: :.*)?$", inspect.getdoc(public), re.MULTILINE)
        assert set(inspect.signature(public).parameters) <= set(", ".join(listed).split(", "))
    names = {"forechart": forechart, "pl": pl, "np": np, "datetime": datetime}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    with contextlib.chdir(project):
        for example in doctest.DocTestFinder().find(public, name, globs=names):
            runner.run(example)
    assert (runner.tries > 0, runner.failures) == (True, 0)
