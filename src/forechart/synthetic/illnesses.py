"""What the simulated inpatients have: each illness with its labs, its wording and its treatment."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Lab:
    item: int
    name: str
    unit: str
    mean: float
    spread: float
    digits: int = 0
    routine: bool = True
    fluid: str = "Blood"


@dataclass(frozen=True)
class Illness:
    code: str  # ICD-9, undotted as in MIMIC
    name: str
    share: float
    phrases: tuple[str, ...]
    labs: dict[str, float] = field(default_factory=dict)  # shifts, in spreads
    chronic: bool = False
    drug: str = ""
    procedure: tuple[str, str, str] | None = None  # code, name, and how a note records it
    made_likelier_by: str = ""


LABS = (
    Lab(50912, "Creatinine", "mg/dL", 0.95, 0.2, 1),
    Lab(51006, "Urea Nitrogen", "mg/dL", 17, 5),
    Lab(50983, "Sodium", "mEq/L", 139, 2.5),
    Lab(50882, "Bicarbonate", "mEq/L", 25, 2.2),
    Lab(50868, "Anion Gap", "mEq/L", 12, 2),
    Lab(50931, "Glucose", "mg/dL", 108, 18),
    Lab(51222, "Hemoglobin", "g/dL", 12.6, 1.1, 1),
    Lab(51265, "Platelet Count", "K/uL", 245, 42),
    Lab(51301, "White Blood Cells", "K/uL", 8, 1.9, 1),
    Lab(51237, "INR(PT)", "", 1.1, 0.12, 1, routine=False),
    Lab(50813, "Lactate", "mmol/L", 1.3, 0.4, 1, routine=False),
    Lab(50821, "pO2", "mm Hg", 92, 9, routine=False),
    Lab(51003, "Troponin T", "ng/mL", 0.03, 0.02, 2, routine=False),
    Lab(51082, "Creatinine", "mg/dL", 95, 30, routine=False, fluid="Urine"),
)

ILLNESSES = (
    Illness(
        "4019",
        "Hypertension",
        0.38,
        ("Long-standing hypertension, on two agents.", "History of high blood pressure."),
        chronic=True,
        drug="Lisinopril",
    ),
    Illness(
        "25000",
        "Type 2 diabetes",
        0.24,
        ("Type 2 diabetes, managed with metformin.", "Known diabetic, on a sliding scale."),
        {"Glucose": 3},
        chronic=True,
    ),
    Illness(
        "496",
        "COPD",
        0.14,
        ("COPD with a long smoking history.", "Chronic airway obstruction, uses inhalers at home."),
        {"Bicarbonate": 1.5},
        chronic=True,
        drug="Tiotropium",
    ),
    Illness(
        "42731",
        "Atrial fibrillation",
        0.2,
        ("Atrial fibrillation, anticoagulated.", "Irregularly irregular rhythm, known atrial fibrillation."),
        {"INR(PT)": 5},
        chronic=True,
    ),
    Illness(
        "4280",
        "Congestive heart failure",
        0.16,
        ("Volume overloaded, consistent with congestive heart failure.", "Heart failure exacerbation, diuresing."),
        {"Urea Nitrogen": 1},
        drug="Furosemide",
        made_likelier_by="4019",
    ),
    Illness(
        "0389",
        "Septicemia",
        0.18,
        ("Blood cultures have turned positive; treating for septicemia.", "Septic picture, antibiotics broadened."),
        {"White Blood Cells": 3.5, "Lactate": 4},
    ),
    Illness(
        "5849",
        "Acute kidney failure",
        0.2,
        ("Acute kidney injury, likely prerenal.", "Renal consulted for acute renal failure."),
        {"Creatinine": 4.5, "Urea Nitrogen": 3},
        procedure=("3995", "Hemodialysis", "Hemodialysis was started today."),
        made_likelier_by="0389",
    ),
    Illness(
        "2851",
        "Acute blood loss anemia",
        0.2,
        ("Acute blood loss anemia, source being sought.", "Anemia from acute bleeding, trending counts."),
        {"Hemoglobin": -3.3},
        procedure=("9904", "Transfusion of packed cells", "Two units of packed red cells were transfused."),
    ),
    Illness(
        "2761",
        "Hyponatremia",
        0.15,
        ("Hyponatremia, fluids restricted.", "Low sodium, probably hypovolemic hyponatremia."),
        {"Sodium": -3.5},
    ),
    Illness(
        "2762",
        "Acidosis",
        0.12,
        ("Anion gap metabolic acidosis.", "Persistent acidosis despite fluids."),
        {"Bicarbonate": -3, "Anion Gap": 3},
        made_likelier_by="0389",
    ),
    Illness(
        "2875",
        "Thrombocytopenia",
        0.13,
        ("Thrombocytopenia, heparin held.", "Platelets have fallen; thrombocytopenia work-up sent."),
        {"Platelet Count": -3.3},
    ),
    Illness(
        "51881",
        "Acute respiratory failure",
        0.14,
        ("Acute hypoxemic respiratory failure.", "Worsening respiratory failure overnight."),
        {"pO2": -3.5},
        procedure=("9604", "Intubation", "Endotracheal tube inserted without complication."),
        made_likelier_by="496",
    ),
    Illness(
        "41071",
        "Subendocardial infarction",
        0.11,
        ("Ruled in for a non-ST-elevation myocardial infarction.", "Subendocardial infarction, cardiology following."),
        {"Troponin T": 6},
        procedure=("8856", "Coronary arteriography", "Taken for coronary angiography."),
        made_likelier_by="25000",
    ),
    Illness(
        "5990",
        "Urinary tract infection",
        0.15,
        ("Urine culture grew E. coli; urinary tract infection.", "Treating a urinary tract infection."),
        {"White Blood Cells": 1},
    ),
)

COMPLAINTS = (
    "weakness",
    "a fall at home",
    "shortness of breath",
    "confusion",
    "nausea and poor context",
    "dizziness",
    "fatigue",
)
ROUTINE = (
    *("Slept well overnight.", "Alert and oriented, follows commands.", "Abdomen soft and non-tender."),
    *(
        "Tolerating a regular diet.",
        "Family visited and were updated.",
        "Walked in the hall with physical therapy.",
    ),
    *("Pain is controlled.", "Skin intact, turned every two hours.", "No acute events since the last note."),
)
PLANS = (
    "Continue current care.",
    "Repeat labs in the morning.",
    "Discuss on rounds.",
    "Monitor and reassess.",
)
