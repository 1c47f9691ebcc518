"""Adds a run folder of each kind in the current format, trained on synthetic data. It never replaces one."""

import shutil
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from sklearn.ensemble import RandomForestClassifier

import forechart
from forechart.models.card import FORMAT
from forechart.synthetic.community import simulate_community
from forechart.synthetic.hospital import simulate_hospital
from support import small_mihst, tiny_encoder

archive = Path(__file__).parent / f"format-{FORMAT}"
if Path(f"{archive}.tar.xz").exists():
    sys.exit(f"Format {FORMAT} is already stored.")

with tempfile.TemporaryDirectory(prefix="forechart-") as scratch:
    folder = Path(scratch)
    notes = {"encoder": str(tiny_encoder(folder / "encoder", "bert")), "precision": "float32"}
    simulate_hospital(folder / "forecast/data", patients=40, seed=0)
    simulate_community(folder / "screening/data", patients=500, seed=0)
    mihst = small_mihst(**notes, inputs=["events", "notes", "demographics"], width=16, max_chunks=4)
    haim = {"family": "haim", **notes, "note_dimensions": 2, "search": {"n_estimators": 8}, "windows": ["1y"]}
    forest = forechart.SklearnEstimator(RandomForestClassifier(3, max_depth=3), inputs=["events"], windows=[])
    studies = {
        "forecast": (
            "mimic3",
            {"kind": "stay_codes", "top_codes": 3, "cutoffs": ["2d"]},
            {"mihst": mihst, "tp_berta": mihst | {"lab_encoder": "tp-berta", "norm": "post"}},
        ),
        "screening": (
            "tables",
            {"kind": "screening", "controls_per_case": 2},
            {
                "haim": haim,
                "linear": haim | {"learner": "logistic", "search": "none"},
                "ensemble": {"family": "ensemble"},
            },
        ),
    }
    for name, (data_format, task, models) in studies.items():
        data = {"format": data_format, "path": folder / name / "data", "synthetic": True}
        forechart.run({"data": data, "task": task, "models": models}, folder / name / "run", models={"forest": forest})
        shutil.rmtree(folder / name / "run/work")
    shutil.make_archive(str(archive), "xztar", folder, owner="root", group="root")
