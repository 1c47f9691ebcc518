"""Build a model card along the headings of TRIPOD+AI, with what is needed to repeat the run."""

from forechart.report.blocks import Paragraph, Section, Table, capitalised, format_number, listed
from forechart.results.findings import SYNTHETIC, ModelFacts
from forechart.results.shareable import ShareableFindings

_FOR_AUTHORS = "For the authors to supply: "
_RECALIBRATED = " The model was trained elsewhere; only its calibration and threshold were fitted on this cohort."
_NEVER_RECORDED = "A score must not reach the patient's record, portal or bill. "


def model_card_section(findings: ShareableFindings) -> Section:
    """Build the TRIPOD+AI checklist, followed by the run's versions, seeds and input fingerprints."""
    rows = [
        [heading, from_run.strip(), _FOR_AUTHORS + still_needed if still_needed else ""]
        for heading, (from_run, still_needed) in _tripod_items(findings).items()
    ]
    header = ["Item", "From this run", "Still needed"]
    checklist = Table("model_card", "Along the headings of TRIPOD+AI", header, rows, text_columns=3)
    provenance = [_provenance_table(name, entries) for name, entries in findings.provenance.items()]
    pointer = Paragraph("The manifest in the run folder has these in full, with the time that each step took.")
    return Section("card", "Model card", [checklist, *provenance, pointer])


def _provenance_table(name: str, entries: dict[str, str]) -> Table:
    header = ["Name", "SHA-256" if name == "inputs" else "Value"]
    name = "random_seeds" if name == "seeds" else name  # `seeds` is the table of each seed's metrics
    return Table(name, capitalised(name.replace("_", " ")), header, list(entries.items()), text_columns=2, folded=True)


def _describe_split(findings: ShareableFindings) -> str:
    split = findings.study.split
    if findings.folds:
        return (
            f"Subjects were dealt into {findings.folds} folds, stratified by outcome, and the held-out predictions "
            "of all folds were pooled. The saved models, and the attributions shown here, come from all subjects."
        )
    if findings.main_split == "held_out" and split.held_out_after:
        return (
            f"Subjects who entered the cohort on or after {split.held_out_after} were held out. Training used only "
            "outcomes that were settled before that date."
        )
    if findings.main_split == "held_out" and split.held_out_sites:
        return f"All subjects of {len(split.held_out_sites)} of the sites were held out."
    return "Splits are by subject."


def _describe_output(model: ModelFacts, folds: int | None) -> str:
    """Say how a model is calibrated, and from what probability it flags."""
    if model.calibration_skipped:
        curve = f"{model.name} is not calibrated, as {model.calibration_skipped}."
    else:
        curve = f"{model.name} has isotonic calibration."
    if folds and not model.calibration_skipped:
        return f"{curve} Each fold has its own threshold, set {model.threshold_reason}."
    if model.threshold is None:
        return curve
    return f"{curve} Its threshold is {format_number(model.threshold)}, set {model.threshold_reason}."


def _tripod_items(findings: ShareableFindings) -> dict[str, tuple[str, str]]:
    """Return, for each heading, what the run can say and what the authors must still supply."""
    study, trained = findings.study, findings.trained
    predictors = "; ".join(f"{model.name}: {listed(model.inputs) or 'as trained'}" for model in trained)
    methods = "; ".join(f"{model.name}: {model.method}" for model in trained)
    outputs = " ".join(_describe_output(model, findings.folds) for model in trained)
    intended_use = f"{findings.task.caution} {_NEVER_RECORDED}" if findings.task.is_sensitive else ""
    if findings.task.controls_per_case:
        sample_size = "All eligible subjects were used, with matched controls."
        class_imbalance = f"{findings.task.controls_per_case} controls were sought for each case."
    else:
        sample_size = "All eligible subjects were used."
        class_imbalance = "Outcome rates are the data's own. If training used a sample, weights restore them."
    return {
        "Objectives": (
            findings.task.question,
            "the clinical context, the intended users and known inequalities.",
        ),
        "Data": (
            f"Records in the {study.data.format} format. {SYNTHETIC if findings.synthetic else ''}",
            "the source, setting and dates.",
        ),
        "Participants": (
            f"{findings.task.population} The section on participants gives their ages, years, sites and flow.",
            "the care pathway, and any treatment received.",
        ),
        "Data preparation": (
            "Each prediction uses only facts known by its time. See the data quality section.",
            "",
        ),
        "Outcome": (findings.task.outcome, "how the outcome was assessed, and whether blind to the predictors."),
        "Predictors": (f"{predictors}.", ""),
        "Sample size": (sample_size, "why that is enough."),
        "Missing data": (
            "Networks skip a missing result, and trees branch on it. Other models use the training mean.",
            "",
        ),
        "Analytical methods": (
            f"{methods}. {_describe_split(findings)} "
            f"Intervals come from {study.evaluation.resamples:,} resamples of subjects.",
            "",
        ),
        "Class imbalance": (class_imbalance, ""),
        "Fairness": (
            "AUROC, sensitivity and the false-alarm rate are given by age, sex, race and ethnicity, where recorded.",
            "which gaps matter, and what was done about them.",
        ),
        "Model output": (f"Patients are scored {findings.task.timing}. {outputs}", ""),
        "Training and evaluation": (
            "Held-out subjects and validation cohorts took no part in fitting, tuning, "
            f"calibration or the choice of threshold.{_RECALIBRATED if findings.before else ''}",
            "",
        ),
        "Ethical approval": ("", "the approving body, and consent or its waiver."),
        "Open science": (
            "The run folder holds the resolved study and the models.",
            "funding, conflicts of interest, protocol, registration and data sharing.",
        ),
        "Patient and public involvement": ("", "who was involved, and how."),
        "Limitations and use": (
            f"{intended_use}This evaluation is retrospective, and no regulatory status is claimed.",
            "interpretation, and how the model would enter care.",
        ),
    }
