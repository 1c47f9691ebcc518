"""Define the illnesses of the simulated inpatients, each with its labs, its wording in notes and its treatment."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Lab:
    """A lab test, with the distribution of its results in a patient who has no illness."""

    item: int  # MIMIC's itemid
    name: str
    unit: str
    mean: float
    spread: float  # the standard deviation
    digits: int = 0  # decimal places in a result
    routine: bool = True  # drawn in most rounds, whatever the patient has
    fluid: str = "Blood"


@dataclass(frozen=True)
class Illness:
    """A diagnosis, with how common it is and the traces that it leaves in a chart."""

    code: str  # ICD-9, undotted as in MIMIC
    name: str
    prevalence: float  # the base fraction of patients who have it
    phrases: tuple[str, ...]  # how a note mentions it
    labs: dict[str, float] = field(default_factory=dict)  # how far it shifts each lab, in standard deviations
    chronic: bool = False
    drug: str = ""
    procedure: tuple[str, str, str] | None = None  # code, name, and how a note records it
    made_likelier_by: str = ""  # the code of another illness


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
        code="4019",
        name="Hypertension",
        prevalence=0.38,
        phrases=("Long-standing hypertension, on two agents.", "History of high blood pressure."),
        chronic=True,
        drug="Lisinopril",
    ),
    Illness(
        code="25000",
        name="Type 2 diabetes",
        prevalence=0.24,
        phrases=("Type 2 diabetes, managed with metformin.", "Known diabetic, on a sliding scale."),
        labs={"Glucose": 3},
        chronic=True,
    ),
    Illness(
        code="496",
        name="COPD",
        prevalence=0.14,
        phrases=("COPD with a long smoking history.", "Chronic airway obstruction, uses inhalers at home."),
        labs={"Bicarbonate": 1.5},
        chronic=True,
        drug="Tiotropium",
    ),
    Illness(
        code="42731",
        name="Atrial fibrillation",
        prevalence=0.2,
        phrases=("Atrial fibrillation, anticoagulated.", "Irregularly irregular rhythm, known atrial fibrillation."),
        labs={"INR(PT)": 5},
        chronic=True,
    ),
    Illness(
        code="4280",
        name="Congestive heart failure",
        prevalence=0.16,
        phrases=(
            "Volume overloaded, consistent with congestive heart failure.",
            "Heart failure exacerbation, diuresing.",
        ),
        labs={"Urea Nitrogen": 1},
        drug="Furosemide",
        made_likelier_by="4019",
    ),
    Illness(
        code="0389",
        name="Septicemia",
        prevalence=0.18,
        phrases=(
            "Blood cultures have turned positive; treating for septicemia.",
            "Septic picture, antibiotics broadened.",
        ),
        labs={"White Blood Cells": 3.5, "Lactate": 4},
    ),
    Illness(
        code="5849",
        name="Acute kidney failure",
        prevalence=0.2,
        phrases=("Acute kidney injury, likely prerenal.", "Renal consulted for acute renal failure."),
        labs={"Creatinine": 4.5, "Urea Nitrogen": 3},
        procedure=("3995", "Hemodialysis", "Hemodialysis was started today."),
        made_likelier_by="0389",
    ),
    Illness(
        code="2851",
        name="Acute blood loss anemia",
        prevalence=0.2,
        phrases=("Acute blood loss anemia, source being sought.", "Anemia from acute bleeding, trending counts."),
        labs={"Hemoglobin": -3.3},
        procedure=("9904", "Transfusion of packed cells", "Two units of packed red cells were transfused."),
    ),
    Illness(
        code="2761",
        name="Hyponatremia",
        prevalence=0.15,
        phrases=("Hyponatremia, fluids restricted.", "Low sodium, probably hypovolemic hyponatremia."),
        labs={"Sodium": -3.5},
    ),
    Illness(
        code="2762",
        name="Acidosis",
        prevalence=0.12,
        phrases=("Anion gap metabolic acidosis.", "Persistent acidosis despite fluids."),
        labs={"Bicarbonate": -3, "Anion Gap": 3},
        made_likelier_by="0389",
    ),
    Illness(
        code="2875",
        name="Thrombocytopenia",
        prevalence=0.13,
        phrases=("Thrombocytopenia, heparin held.", "Platelets have fallen; thrombocytopenia work-up sent."),
        labs={"Platelet Count": -3.3},
    ),
    Illness(
        code="51881",
        name="Acute respiratory failure",
        prevalence=0.14,
        phrases=("Acute hypoxemic respiratory failure.", "Worsening respiratory failure overnight."),
        labs={"pO2": -3.5},
        procedure=("9604", "Intubation", "Endotracheal tube inserted without complication."),
        made_likelier_by="496",
    ),
    Illness(
        code="41071",
        name="Subendocardial infarction",
        prevalence=0.11,
        phrases=(
            "Ruled in for a non-ST-elevation myocardial infarction.",
            "Subendocardial infarction, cardiology following.",
        ),
        labs={"Troponin T": 6},
        procedure=("8856", "Coronary arteriography", "Taken for coronary angiography."),
        made_likelier_by="25000",
    ),
    Illness(
        code="5990",
        name="Urinary tract infection",
        prevalence=0.15,
        phrases=("Urine culture grew E. coli; urinary tract infection.", "Treating a urinary tract infection."),
        labs={"White Blood Cells": 1},
    ),
)

# Filler for notes: presenting complaints, routine observations and plans.
COMPLAINTS = (
    "weakness",
    "a fall at home",
    "shortness of breath",
    "confusion",
    "nausea and poor intake",
    "dizziness",
    "fatigue",
)
ROUTINE = (
    "Slept well overnight.",
    "Alert and oriented, follows commands.",
    "Abdomen soft and non-tender.",
    "Tolerating a regular diet.",
    "Family visited and were updated.",
    "Walked in the hall with physical therapy.",
    "Pain is controlled.",
    "Skin intact, turned every two hours.",
    "No acute events since the last note.",
)
PLANS = (
    "Continue current care.",
    "Repeat labs in the morning.",
    "Discuss on rounds.",
    "Monitor and reassess.",
)
