"""The body sites of imaging studies, by their CPT codes."""

CPT_RANGES = {
    "head and neck": (70010, 70559),
    "chest": (71045, 71555),
    "spine and pelvis": (72020, 72295),
    "upper limb": (73000, 73225),
    "lower limb": (73501, 73725),
    "abdomen": (74018, 74190),
    "breast": (77046, 77067),
}
CPT_CODE = r"^(?:CPT|HCPCS)/(\d{5})$"
