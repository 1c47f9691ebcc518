"""List the two sets of top-50 labels of the MIMIC-III coding benchmark, and the sizes of its splits."""

_CAML = """
    038.9 244.9 250.00 272.0 272.4 276.1 276.2 285.1 285.9 287.5 305.1 311 33.24 36.15 37.22 37.23 38.91
    38.93 39.61 39.95 401.9 403.90 410.71 412 414.01 424.0 427.31 428.0 45.13 486 496 507.0 511.9 518.81
    530.81 584.9 585.9 599.0 88.56 88.72 96.04 96.6 96.71 96.72 99.04 99.15 995.92 V15.82 V45.81 V58.61
"""
_MIHST = _CAML.replace("37.23", "V45.82").replace("511.9", "V58.67")


def _with_system(code: str) -> str:
    """Prefix an ICD-9 code with its system. Only a procedure has its dot after two digits."""
    system = "ICD9PCS" if code[2] == "." else "ICD9CM"
    return f"{system}/{code}"


CODE_LISTS = {
    "caml-50": tuple(map(_with_system, _CAML.split())),
    "mihst-50": tuple(map(_with_system, _MIHST.split())),
}
BENCHMARK_STAYS = {"train": 8066, "tuning": 1573, "held_out": 1729}
