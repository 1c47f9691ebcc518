"""`review`: what a clinician must read before trusting a screen."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import polars as pl

from forechart.errors import InputError
from forechart.models.card import read_card
from forechart.pipeline.folder import FORMAT, LEAKS_FILE, RunFolder, claimed, read_manifest
from forechart.pipeline.leaks import find_leaks
from forechart.pipeline.outputs import check_page_path
from forechart.pipeline.preparation import PreparedStudy, prepare_study
from forechart.progress import step
from forechart.report.blocks import Paragraph, Section
from forechart.report.rendering import render
from forechart.report.review import enrichment_section, errors_section, leaks_section, redaction_section
from forechart.results.findings import split_name
from forechart.results.leaks.checks import DEVELOPMENT_SPLITS, class_names, commonest_labels, draw_sample
from forechart.results.leaks.finding import LEAKS
from forechart.results.review import enriched_codes, enriched_phrases, redaction_sample, wrong_charts
from forechart.scratch import scratch_folder
from forechart.storage import write_text
from forechart.study import load_study

_MAX_SUBJECTS = 1000  # in the cohort, and again outside it, whose redaction is shown


def review(run: str | PathLike[str], out: str | PathLike[str]) -> Path:
    """Write the page on which a clinician reviews a model.

    The page shows the codes and phrases that are most enriched in cases, what redaction removed and kept, and a blinded
    sample of false alarms and misses. If the run has several labels, the page is about the commonest label.

    Parameters
    ----------
    run : path
        The folder of a run, which may be a run that the leak checks stopped. The study's data must still be in place.
    out : path
        The ``.html`` file to write. It holds patient data, and only you can read it.

    Returns
    -------
    pathlib.Path
        The path of the page.

    Examples
    --------
    >>> forechart.review("runs/first", "review.html").name
    'review.html'
    """
    run, out = Path(run).resolve(), Path(out)
    check_page_path(out)
    manifest = read_manifest(run)
    if not manifest or manifest["purpose"] != "run" or not manifest.get("cohort"):
        raise InputError(f"{run} holds no run that has built its cohort.", "Give the --out folder of `forechart run`.")
    with _work_folder(run, manifest["format"]) as folder:
        prepared = prepare_study(load_study(run / "study.toml"), folder, quiet=True, as_stored=True)
        has_leaks_file = (run / LEAKS_FILE).is_file()
        leaks = (
            pl.read_csv(run / LEAKS_FILE, schema=LEAKS, glob=False) if has_leaks_file else find_leaks(prepared, folder)
        )
        with step("Preparing the review"):
            label = commonest_labels(prepared.cohort)[0]
            sections = [leaks_section(leaks), _enrichment(prepared, label)]
            if prepared.task.rules:
                subjects = _subjects_to_show(prepared)
                sample = redaction_sample(prepared.task.rules, prepared.timeline, subjects, prepared.study.seed)
                sections.append(redaction_section(sample))
            sections.append(_errors(run, manifest.get("best"), prepared, label))
    page = render(
        "review.html",
        sections=sections,
        task=prepared.task.describe(prepared.cohort.labels),
        synthetic=prepared.study.data.synthetic,
        has_changed=prepared.key != manifest["cohort"],
    )
    write_text(out, page)
    return out


@contextmanager
def _work_folder(run: Path, run_format: int) -> Iterator[RunFolder]:
    """Use the run's own prepared charts. A run of an earlier format is left as it is."""
    with scratch_folder() as scratch, claimed(run if run_format == FORMAT else scratch, "run") as folder:
        yield folder


def _enrichment(prepared: PreparedStudy, label: int) -> Section:
    cohort = prepared.cohort.split(*DEVELOPMENT_SPLITS)
    sample = draw_sample(prepared.task, prepared.prepared, cohort, prepared.study.seed)
    classes = sample.classes(label, class_names(prepared.task, cohort, label))
    return enrichment_section(enriched_codes(sample, classes), enriched_phrases(sample, classes), classes.names)


def _subjects_to_show(prepared: PreparedStudy) -> pl.Series:
    """Draw from the training and tuning splits, and from those whom the cohort left out, perhaps for a disclosure."""
    outside = prepared.timeline.subjects.join(prepared.cohort.subjects, on="subject_id", how="anti")
    groups = (prepared.cohort.split(*DEVELOPMENT_SPLITS).subjects, outside)
    return pl.concat(group["subject_id"].sort().shuffle(prepared.study.seed).head(_MAX_SUBJECTS) for group in groups)


def _errors(run: Path, best: str | None, prepared: PreparedStudy, label: int) -> Section:
    """Draw the errors from the tuning split if there is one, so that what the review changes is not tuned to a test."""

    def absent(reason: str) -> Section:
        return Section("errors", "False alarms and misses", [Paragraph(f"There are none to show, as {reason}.")])

    if not (run / "predictions.parquet").is_file():
        return absent("this run has scored no model")
    scored = pl.scan_parquet(run / "predictions.parquet", glob=False).filter(label=prepared.cohort.labels[label])
    model = best or scored.select(pl.col("model").first()).collect().item()
    threshold = read_card(run / "models" / model).calibration.threshold if model else None
    if threshold is None:
        return absent("the model has no threshold")
    predictions = scored.filter(model=model).collect()
    split = "tuning" if "tuning" in predictions["split"] else predictions["split"][0]
    charts = list(wrong_charts(prepared.prepared, predictions.filter(split=split), threshold, prepared.study.seed))
    return errors_section(charts, model, "cross-validation" if prepared.folds else split_name(split))
