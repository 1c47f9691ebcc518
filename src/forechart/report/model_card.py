"""A model card along the headings of TRIPOD+AI, and what is needed to repeat the run."""

from forechart.report.blocks import Note, Section, Table, number
from forechart.results.findings import SYNTHETIC, Findings

AUTHORS = "For the authors to supply: "


def model_card(findings: Findings) -> Section:
    study, trained = findings.study, findings.trained
    calibration = [
        f"{model.name}: "
        + (
            f"not calibrated, as {model.calibration_skipped}"
            if model.calibration_skipped
            else f"isotonic calibration; flagged from {number(model.threshold)}, for {model.threshold_rule}"
        )
        for model in trained
    ]
    use = (
        "A prompt for a private, supportive conversation. It is no diagnosis, "
        "and must not reach the patient's record, portal or bill. "
        if findings.task.is_sensitive
        else ""
    )
    items = {
        "Objectives": (
            findings.task.question,
            "the clinical context, the intended users and known inequalities.",
        ),
        "Data": (
            f"Records in the {study.data.format} format. {SYNTHETIC if findings.synthetic else ''}",
            "the source, setting and dates.",
        ),
        "Participants": (
            "See the participant flow and the cohort characteristics.",
            "the care pathway, and any treatment received.",
        ),
        "Data preparation": (
            "Each prediction uses only facts known by its time. See the data quality section.",
            "",
        ),
        "Outcome": (findings.task.outcome, "how the outcome was assessed, and whether blind to the predictors."),
        "Predictors": (
            "; ".join(f"{model.name}: {' and '.join(model.inputs) or 'as trained'}" for model in trained) + ".",
            "",
        ),
        "Sample size": (
            "All eligible subjects were used"
            + (", with matched controls." if findings.task.controls_per_case else "."),
            "why that is enough.",
        ),
        "Missing data": (
            "A missing result stays missing: networks skip it, trees branch on it, "
            "and a model that can do neither takes the training mean.",
            "",
        ),
        "Analytical methods": (
            "; ".join(f"{model.name}: {model.method}" for model in trained)
            + f". Splits are by subject. Intervals come from {study.evaluation.resamples:,} resamples of subjects.",
            "",
        ),
        "Class imbalance": (
            f"{findings.task.controls_per_case} controls were sought for each case."
            if findings.task.controls_per_case
            else "Outcome rates are the data's own. Where moments were thinned, weights restore them.",
            "",
        ),
        "Fairness": (
            "Performance is given by age, sex, race and ethnicity, where these are recorded.",
            "which gaps matter, and what was done about them.",
        ),
        "Model output": ("; ".join(calibration) + ".", ""),
        "Training and evaluation": (
            "Held-out subjects and validation cohorts took no part in fitting, tuning, "
            "calibration or the choice of threshold.",
            "",
        ),
        "Ethical approval": ("", "the approving body, and consent or its waiver."),
        "Open science": (
            "The run folder holds the resolved study and the models.",
            "funding, conflicts of interest, protocol, registration and data sharing.",
        ),
        "Patient and public involvement": ("", "who was involved, and how."),
        "Limitations and use": (
            f"{use}This evaluation is retrospective, and no regulatory status is claimed.",
            "interpretation, and how the model would enter care.",
        ),
    }
    rows = [
        [item, filled.strip(), AUTHORS + open_point if open_point else ""]
        for item, (filled, open_point) in items.items()
    ]
    return Section(
        "card",
        "Model card",
        [
            Table(
                "model_card",
                "Along the headings of TRIPOD+AI",
                ["Item", "From this run", "Still needed"],
                rows,
                text_columns=3,
            ),
            *(
                Table(
                    name,
                    name.capitalize(),
                    ["Name", "SHA-256" if name == "inputs" else "Value"],
                    [[*pair] for pair in entries.items()],
                    text_columns=2,
                    folded=True,
                )
                for name, entries in findings.provenance.items()
            ),
            Note("The manifest in the run folder has these in full, with the time that each step took."),
        ],
    )
