"""The sources, tasks and model families that a study can name. A new one needs its module, and one line here.

They are named in text so that each is imported only when a study or a model uses it.
"""

SOURCES = {
    "mimic3": "forechart.sources.mimic3",
    "mimic4": "forechart.sources.mimic4",
    "meds": "forechart.sources.meds",
    "omop": "forechart.sources.omop",
    "fhir": "forechart.sources.fhir",
    "tables": "forechart.sources.tables",
}
TASKS = {
    "stay_codes": "forechart.tasks.stay_codes.settings:StayCodesSettings",
    "outcome": "forechart.tasks.outcome.settings:OutcomeSettings",
    "labels": "forechart.tasks.labels:LabelsSettings",
    "screening": "forechart.tasks.screening.settings:ScreeningSettings",
}
FAMILIES = {
    "mihst": "forechart.models.mihst.settings:MihstSettings",
    "haim": "forechart.models.haim.settings:HaimSettings",
    "ensemble": "forechart.models.ensemble.settings:EnsembleSettings",
}
