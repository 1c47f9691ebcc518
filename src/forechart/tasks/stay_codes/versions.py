"""Each stay's billed ICD codes, and the version of ICD in which it is coded."""

import polars as pl

from forechart.codes.icd import equivalent_categories
from forechart.codes.systems import ICD_DIAGNOSES, ICD_PROCEDURES, ICD_SYSTEMS, category_of, system_of
from forechart.timeline import Timeline
from forechart.timeline.schema import IS_STANDING, STAY_KEY

ICD_VERSION = pl.when(pl.col("code").str.starts_with("ICD9")).then(9).otherwise(10)

_MIN_TRANSLATED_FRACTION = 0.5  # a hospital's own translations often differ from the General Equivalence Mapping
_MIN_ICD10_FRACTION = 0.1  # for so few stays, it is not worth translating all the others


def billed_codes(timeline: Timeline) -> pl.DataFrame:
    """Return the distinct ICD codes that each stay was billed with."""
    is_icd = system_of(pl.col("code")).is_in(ICD_SYSTEMS) & pl.col("billed_with").is_not_null() & IS_STANDING
    per_shard = [events.select(*STAY_KEY, "code").unique() for events in timeline.events(is_icd)]
    return pl.concat(per_shard) if per_shard else timeline.select(is_icd).select(*STAY_KEY, "code")


def icd_versions(codes: pl.DataFrame) -> pl.DataFrame:
    """Say for each stay whether it is coded `in_icd9`, and whether `in_icd10`.

    A stay with both versions is coded in one if most of its codes of the other are translations of those.
    """
    codes = codes.with_columns(version=ICD_VERSION, category=category_of(pl.col("code")), is_translated=False)
    mixed = codes.filter(pl.col("version").n_unique().over(STAY_KEY) > 1)
    if mixed.height:
        pairs = equivalent_categories()
        both_ways = pl.concat(
            [pairs.select(category="icd9", other="icd10"), pairs.select(category="icd10", other="icd9")]
        )
        present = mixed.select(*STAY_KEY, other="category")
        translated = mixed.join(both_ways, on="category").join(present, on=[*STAY_KEY, "other"], how="semi")
        codes = codes.update(translated.select(*STAY_KEY, "code", is_translated=True).unique(), on=[*STAY_KEY, "code"])

    def is_coded_in(version: int) -> pl.Expr:
        is_other = pl.col("version") != version
        return (~is_other).any() & (
            pl.col("is_translated").filter(is_other).mean().fill_null(1) >= _MIN_TRANSLATED_FRACTION
        )

    return codes.group_by(STAY_KEY).agg(in_icd9=is_coded_in(9), in_icd10=is_coded_in(10))


def coding_systems(codes: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each `system` in which a stay is coded, so that the lack of a code there means a negative.

    A stay with no procedure counts as coded in the system of procedures that goes with its diagnoses in this data.
    """
    is_diagnosis = system_of(pl.col("code")).is_in(ICD_DIAGNOSES)
    versions = icd_versions(codes.filter(is_diagnosis))
    diagnoses = pl.concat(
        versions.filter(f"in_icd{version}").select(*STAY_KEY, system=pl.lit(f"ICD{version}CM")) for version in (9, 10)
    )
    procedures = codes.filter(~is_diagnosis).select(*STAY_KEY, system=system_of(pl.col("code"))).unique()
    usual = dict(zip(ICD_DIAGNOSES, ICD_PROCEDURES, strict=True))
    pairs = diagnoses.join(procedures, on=STAY_KEY).group_by("system", "system_right").len()
    usual |= dict(pairs.sort("len", "system_right").drop("len").iter_rows())  # the commonest comes last

    without_procedures = diagnoses.join(procedures, on=STAY_KEY, how="anti")
    without_diagnoses = procedures.join(versions, on=STAY_KEY, how="anti")
    return pl.concat(
        [
            diagnoses,
            procedures,
            without_procedures.with_columns(pl.col("system").replace(usual)),
            without_diagnoses.with_columns(pl.col("system").str.replace("PCS", "CM")),
        ]
    ).unique()


def choose_systems(coded: pl.DataFrame) -> list[str]:
    """Choose the labels' system of diagnoses and of procedures, from the training stays' `coding_systems`.

    Each is ICD-10, unless nearly all stays are coded in ICD-9, and more of them than in ICD-10.
    """
    chosen = []
    for icd9, icd10 in (ICD_DIAGNOSES, ICD_PROCEDURES):
        in_icd9, in_icd10 = coded.filter(system=icd9), coded.filter(system=icd10)
        only_icd10 = in_icd10.join(in_icd9, on=STAY_KEY, how="anti").height
        is_nearly_all = only_icd10 < _MIN_ICD10_FRACTION * (in_icd9.height + only_icd10)
        chosen.append(icd9 if is_nearly_all and in_icd9.height > in_icd10.height else icd10)
    return chosen
