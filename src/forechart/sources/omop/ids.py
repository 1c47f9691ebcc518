"""The standard OMOP concept ids that are understood even if a dataset has no vocabulary."""


def _ids(*ids: int | range) -> list[str]:
    return [str(number) for given in ids for number in (given if isinstance(given, range) else [given])]


VISIT_NAMES = {
    **dict.fromkeys(_ids(9201, 8717, 581383, 581384, 581385, 8971), "inpatient"),
    **dict.fromkeys(_ids(32037, 581379), "intensive care"),
    **dict.fromkeys(_ids(9203, 8870, 581381, 8782), "emergency"),
    **dict.fromkeys(_ids(9202, 581477, 581476, 581458, 32036, 5083, 5084, 722455, 8756, 8940, 8883), "outpatient"),
    "262": "emergency and inpatient",
}
SEXES = {"8507": "male", "8532": "female", "8521": "other", "8551": "unknown"}
RACES = {
    "8527": "white",
    "8516": "black or african american",
    "8515": "asian",
    "8657": "american indian or alaska native",
    "8557": "native hawaiian or other pacific islander",
}
ETHNICITIES = {"38003563": "hispanic or latino", "38003564": "not hispanic or latino"}

ICU_DETAILS = _ids(32037, 581379, 581382, 4148981)  # as a visit detail or a care site's place of service
PATIENT_DIED = "4216643"
STILL_PATIENT = "32220"  # the type of a visit whose end is only the day of the extract
# Problem lists, chief complaints and orders are written during care. A condition of any other type may be billed.
TYPES_WRITTEN_DURING_CARE = _ids(32840, 38000245, 32822, 42894222, 32833, 38000275)
# Claims, bills and discharge records, in the present type concepts and then in the retired ones.
TYPES_FROM_BILLS = _ids(
    *(range(32810, 32813), 32814, 32816, 32821, 32823, 32824, range(32844, 32847), range(32852, 32856)),
    *(range(32859, 32862), 32869, range(32871, 32876), 32881, 32886),
    *(32019, range(38000183, 38000245), range(38000248, 38000275)),
)
TYPES_OF_PAST_MEDICATIONS = _ids(32830, 32865, 38000178)  # lists and self-reports, whose start is backdated
TYPES_FROM_LABS = _ids(32856, 32878, 32884, 32835, 44818702)
FINAL_STATUSES = _ids(32896, 32903, 32909, 4230359)  # discharge diagnoses
PRELIMINARY_STATUSES = _ids(32899, 4033240)
NOTE_TYPES = {
    **dict.fromkeys(_ids(32824, 44814637), "discharge summary"),
    **dict.fromkeys(_ids(32841, 44814641), "radiology report"),
    **dict.fromkeys(_ids(32835, 44814642), "pathology report"),
}
COMPARATORS = {"4171756": "<", "4171754": "<=", "4172704": ">", "4171755": ">="}  # by operator concept
