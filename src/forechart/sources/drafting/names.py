"""The names that record systems give their tables and columns.

Columns are matched by `normalise_name`. Where a role has several patterns, the earlier ones are preferred.
"""

import re

_SUBJECT = r"(subject|patient|pat|pt|person|member|bene|beneficiary|participant)"
_STAY = r"(stay|visit|enc|encntr|encounter|admission|hadm|episode|spell|contact|attendance)"
_ID = r"(id|no|nbr|num|number|key|ref|#)"
_WHEN = r"(date)?(time|date|dt|dttm|dtm|ts|timestamp|at|on|inst|instant|instantdttm)?"
_ANY_WHEN = r"(date)?(time|date|dt|dttm|dtm|ts|timestamp|at|on|inst|instant|instantdttm)"
_CODED = r"(c|cd|code|name|desc|disp)?"

RECORD_NUMBER = rf"{_SUBJECT}?(mrn|medicalrecord){_ID}?|epicpmrn|(nhs|hospital)(no|number)"
SUBJECT_ID = ("subjectid", "empi", rf"{_SUBJECT}(durable)?{_ID}", "mrn", RECORD_NUMBER, _SUBJECT)
STAY_ID = (
    "stayid",
    rf"{_STAY}{_ID}|(patenc)?csn{_ID}?|visitoccurrenceid|patientunitstayid",
    rf"encounter|visit|(clm|claim){_ID}",
)
ICU_STAY_ID = rf"icu(stay)?{_ID}"
ANY_ID = rf".*{_ID}|.*(mrn|csn|uuid|guid)"

# Times
BIRTH = (rf"dob|(pat|patient|bene)?birth(day|year|{_WHEN})|(date|year)ofbirth|born",)
ADMISSION = (
    rf"(hosp|hospital|clm|{_STAY})?(admit|admitted|admission|admsn|adm|arrival|arrived|arrive|checkin|reg){_WHEN}",
    rf"{_STAY}(start|begin){_WHEN}|dateofadmission|in(time|dttm)",
)
DISCHARGE = (
    rf"(hosp|hospital|nchbene|{_STAY})?(disch|dischrg|dschrg|discharged?|departure|departed|depart|checkout){_WHEN}",
    rf"{_STAY}(end|stop){_WHEN}|dateofdischarge|out(time|dttm)|left{_WHEN}|(clm|claim)thru{_WHEN}",
)
DEATH = (rf"(pat|patient|bene)?(death|deceased|died){_ANY_WHEN}|(date|time)ofdeath|dod",)
START = (rf"(start|begin|(clm|claim)?from){_WHEN}",)
END = (rf"(end|stop|thru){_WHEN}",)
APPOINTMENT = (rf"(appt|appointment){_WHEN}",)
CONTACT = (rf"(contact|enc|encounter){_ANY_WHEN}",)
VISIT_DAY = (rf"(visit|service|srvc){_ANY_WHEN}|dateof(visit|service)",)
RELEASED = (
    "knownat",
    rf"(result|resulted|reported|released|signed|verified|issued|final|finalized|available){_ANY_WHEN}",
    r"resulted|signed|issued|reported|verified|released",
)
KNOWN_AT = (*RELEASED, rf"(known|store|stored|filed?|entry|entered|created?){_ANY_WHEN}|dateofentry|entered|filed")
TIME = (
    "time",
    rf"(specimen|specimn|spec|sample)?(drawn?|collect|collected|collection|taken){_WHEN}|specimen{_ANY_WHEN}",
    rf"(measured|recorded|written|given|performed|observed|charted|administered|dispensed){_WHEN}",
    r"(chart|event|eventend|obs|observation|effective|measure|measurement|lab|test|vital|vitals|note|document|report|"
    r"exam|study|admin|medadminstart|dispense|fill|medication|med|rx|drug|dx|diagnosis|px|proc|procedure|seq)"
    + _ANY_WHEN,
    r"(date)?(time)?|timestamp|dttm|when|day",
)
REPORTED = (rf"report{_ANY_WHEN}",)  # the time itself, unless the table has another
ORDERED = (rf"(rx|lab|origin?)?(order|ordered|ordering|prescribed){_WHEN}",)
BACKDATED = (rf"(onset|noted){_WHEN}",)
# These tell nothing of when a fact could first be seen.
OTHER_TIME = r".*(birth|dob|death|resolv|expir|import|extract|download|load|update|valid|discon|end|stop).*"
ENROLMENT = (
    rf"reportdate|(program|programme)?(enrol+|enrol+ment|enrol+ed|referral|referred|disclosure|intake){_WHEN}",
    r"date(of)?(enrol+(ed|ment)|refer+(ed|al)|intake|disclosure)",
)
OFFSET = r".*offset.*|(second|minute|hour|day)s?((since|from|after).+)?"

# Events and notes
_NUMBERED = r"(cm|pcs)?(list|code|cd|codes)?\d*"
DIAGNOSIS_CODE = (
    rf"(current|primary|principal|secondary|admtng|admitting|line)?icd(9|10)?(dx|dgns|diag)?{_NUMBERED}",
    rf"(primary|principal|secondary|admtng|admitting|prncpal)?(dx|diag|diagnosis|dgns)(icd(9|10)?)?{_NUMBERED}",
)
PROCEDURE_CODE = (
    rf"(cpt4?|hcpcs){_NUMBERED}|icd(9|10)?(prcdr|proc|px){_NUMBERED}|icd10pcs(code)?\d*",
    rf"(primary|principal)?(px|proc|procedure|prcdr){_NUMBERED}",
)
_THING = (
    r"(lab|test|labtest|item|drug|med|medication|component|analyte|exam|measure|flomeas|vital|concept|event|"
    r"observation|obsclin|obsgen|medadmin|problem|condition|vaccine|parameter|variable)"
)
LOCAL_ID = r"(lab|test|item|drug|medication|component|flomeas|dx)id"  # the key of a hospital's own dictionary
CODE = (
    "code",
    r"(lab)?(loinc|rxnorm|snomed|snomedct|ndc)(code|cd|cui|id)?|rxcui",
    *DIAGNOSIS_CODE,
    *PROCEDURE_CODE,
    rf"{_THING}(code|cd)",
    rf"(raw)?({_THING}|dx|diagnosis|proc|procedure|treatment)(name|string)?",
    LOCAL_ID,
)
DESCRIPTION = ("description", rf"({_THING}|code|dx|diagnosis|proc|procedure)(description|desc|name)|medication|display")
CODE_SYSTEM = (r"codesystem", r"(code|coding)(system|type|set)|vocabulary(id)?|icdversion")
POSSIBLE_CODE_SYSTEM = (r"system|(dx|px|condition|obsclin|obsgen|medadmin)type",)
NUMBER = ("numericvalue", r"(ord|result|value)?num(eric)?(value|result)?|nvalnum|valueasnumber")
VALUE = (r"(result|lab|ord|meas|obs|test)?(value|val|result)|reading",)
WORDED_VALUE = (r"textvalue|tvalchar|resultqual|(result|value)text|valueasstring",)
UNIT = ("unit", r"(result|value|reference)?(units?|uom)|unitscd")
TEXT = ("text", r"(note|report|document|doc)(text|txt|body|narrative|content)", r"body|narrative|content|notes?|report")
NOTE_TYPE = (
    r"notetype",
    r"(note|document|doc|report)(description|title)",
    rf"(note|document|doc|report)(type|kind|category|class){_CODED}",
    r"category|type|kind|title",
)
NOTE_ID = (rf"(note|document|doc|report){_ID}",)
LINE = (rf"(note|text)?line{_ID}?",)

# Stays and subjects
STAY_TYPE = (
    "staytype",
    rf"(adt)?({_STAY}|patient|pat|pt)(type|class|kind)(class)?{_CODED}|inpatientoutpatient|inout(cd)?|setting",
    r"type|class",
)
STATUS = (rf"(appt|appointment|{_STAY})?status{_CODED}",)
DIED = (
    r"died|(hospital|hosp)expire(d|flag)|(in)?(hospital|hosp)(death|mortality)(flag)?|diedinhospital",
    r"(hosp|hospital)?(disch|discharge)(disposition|disp|status|location)(name|desc)?|disposition",
)
DECEASED = (r"(is)?(deceased|dead|died)(flag|ind)?|vitalstatus|(death|expire)(flag|ind)",)
SEX = (
    "sex",
    rf"(pat|patient|bene|legal|birth|administrative)?(sex|gender)(legalsex|atbirth|ident)?{_CODED}",
)
RACE = ("race", rf"(pat|patient|bene|primary)?race1?{_CODED}")
ETHNICITY = ("ethnicity", rf"(ethnicity|ethnicgroup|ethnicgrp){_CODED}")
AGE = (r"(pat|patient)?age(in)?(years|yrs)?",)
ZIP = ("zip", r"(pat|patient|home)?(zip5?|zipcode|zipcd|postcode|postalcode)")
SITE = ("site", r"(site|hospital|facility)(id|name)?")

# Measurements that may have a column each. A name may end with a unit.
_UNITS = r"(kg|lbs?|cm|in|c|f|bpm|mmhg|%|pct|mgdl|gdl|mmoll|umoll|meql|gl|ul|ngml)?"
VITAL_SIGN = (
    r"(hr|heartrate|pulse(rate)?|rr|resp(iratory|irations?)?(rate)?|temp(erature)?|(ni)?(sys|dias)?a?bp|map|[sdm]bp|"
    r"(systolic|diastolic)(bp)?|bp(systolic|diastolic|sys|dia)|(systolic|diastolic)?bloodpressure|s[pa]o2|o2sat|fio2|"
    rf"etco2|weight|wt|height|ht|(original)?bmi|gcs|pain(score)?){_UNITS}"
)
LAB_TEST = (
    r"(sodium|na|potassium|k|chloride|cl|bicarbonate|bicar|hco3|calcium|ca|magnesium|mg|phosphate|phos|glucose|glu|"
    r"creatinine|creat?|bun|urea|egfr|albumin|alb|alt|ast|alp|ggt|bilirubin|bili|lactate|lact|ph|pa?co2|pa?o2|wbc|rbc|"
    r"ha?emoglobin|hgb|hb|ha?ematocrit|hct|platelets?|plt|mcv|mchc?|inr|a?ptt|fibrinogen|crp|esr|ferritin|troponin[it]?|"
    rf"bnp|ck|ckmb|ldh|lipase|tsh|hba1c|a1c|cholesterol|ldl|hdl|triglycerides){_UNITS}"
)
SYSTEM_BY_COLUMN = {
    r"icd10(pcs|pr|px)": "ICD10PCS",
    "icd10": "ICD10",
    "icd9": "ICD9",
    "loinc": "LOINC",
    "cpt": "CPT",
    "hcpcs": "HCPCS",
    "rxnorm|rxcui": "RXNORM",
    "snomed": "SNOMED",
    "ndc": "NDC",
}

# Tables are matched by the words of their names. The short words are those of RPDR's files.
OUTCOMES = r"outcomes?|labels?|targets?|deaths?|mortality|readmi\w*|predictions?|scores|follow ?up"
DEATHS = r"deaths?|mortality|deceased"
PROGRAMME = r"enrol+(ments?|ed|ees)?|programs?|programmes?|advoca\w+|cases|disclosures?|dv|ipv|intakes?(?! (and )?out)"
OTHER_LISTS = r"referrals?|registry|register|cohorts?|controls|flags?|fyi|alerts?|consents?|trials?|worklist"
COVERAGE = r"insurance|coverage|payers?|eligibility"
COVERAGE_COLUMN = r"enr(start|end|basis).*|.*(payer|payor|insur|coverage|plan(id|name)).*"
MERGES = r"merged?|merges|crosswalk|xwalk|mapping|xref"
SUBJECTS = r"patients?|subjects?|persons?|people|members?|participants?|demographics?|dem|beneficiary"
STAYS = (
    r"(icu|ed)?stays?|visits?|encounters?|enc|admissions?|admits|episodes|spells|attendances|appointments?|"
    r"hospitali[sz]ations?|inpatients?|outpatients?"
)
ICU = r"icu|icustays?"
SUMMARIES = r"discharge|summary|summaries|final|totals?"
STAY_DETAILS = r"rsn|reasons?|transfers?|adt|providers?|charges?"
STAY_TYPE_BY_TABLE = {
    "emergency": r"ed|er|edstays|emergency",
    "outpatient": r"outpatients?|clinic|office|appointments?",
    "inpatient": r"inpatients?|admissions?|admits|hospitali[sz]ations?|(icu)?stays?|spells|hsp",
}
NOTES = r"notes?|noteevents|documents?|reports?|letters?|summar(y|ies)|narratives?|radiology|pathology|rad|prg|dis|hno"
EVENTS = r"events?|facts?|observations?|obs|measurements?|results?|flowsheets?|flwsht|chartevents"
PROBLEM_LIST = r"problems?|problemlist"
ORDERS = r"orders?"
KIND_BY_TABLE = {
    "vital": r"vitals?|vital(signs?|a?periodic)|phy",
    "lab": r"labs?|laboratory|lab(events|results?|tests?)|order results|microbiology|micro|mic|cultures?",
    "diagnosis": rf"diagnos[ei]s|dx|dia|diag|conditions?|{PROBLEM_LIST}",
    "medication": r"meds?|medications?|drugs?|rx|prescri\w+|dispensing|pharmacy|e?mar|immuni[sz]ations?|vaccin\w+",
    "imaging": r"imaging|radiology|rdt",
    "procedure": r"procs?|procedures?|px|prc|surger(y|ies)|surgical",
    "other": r"treatments?|interventions?",
}


def words_of(name: str) -> str:
    """Split a table's name into lower-case words, such as "lab results" for LabResults_2020."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
