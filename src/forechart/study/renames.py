"""The [data.rename] section: other names for the data's code systems, codes, units, results and note types."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, StringConstraints, model_validator

from forechart.errors import StudyError
from forechart.study.section import Section, read_toml, validated

NewName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Conversion(Section):
    """Another unit for a result, which becomes `value * factor + offset`."""

    unit: str = Field(description="The unit after the conversion.")
    factor: PositiveFloat = Field(description="The number by which each value is multiplied.")
    offset: float = Field(0.0, description="The number that is added to each value after the multiplication.")


class Renames(Section):
    """Each key is a name in the data, in any case, and its value is the name to read it as."""

    systems: dict[str, str] = Field(
        {}, description='New names for code systems, as in `{ LIS = "LAB" }`. The empty name `""` stands for no system.'
    )
    codes: dict[str, NewName] = Field(
        {}, description='New names for codes, each written with its system, as in `{ "LOINC/2160-0" = "LAB/50912" }`.'
    )
    units: dict[str, str | Conversion] = Field(
        {},
        description='New names for units, or conversions to other units. A key such as `"umol/L"` applies to every '
        'code, and a key such as `"LAB/50912 [umol/L]"` applies to that code alone.',
    )
    results: dict[str, NewName] = Field(
        {},
        description='New names for worded results. A key such as `"POS"` applies to every code, and a key such as '
        '`"LAB/screen = POS"` applies to that code alone.',
    )
    note_types: dict[str, NewName] = Field(
        {}, description='New names for note types, as in `{ "Progress note" = "Progress" }`.'
    )

    @model_validator(mode="after")
    def _refuse_keys_that_differ_only_in_case(self) -> Self:
        for section, names in self:
            first_targets: dict[str, Any] = {}
            for name, target in names.items():
                if first_targets.setdefault(name.strip().lower(), target) != target:
                    raise ValueError(f"{section} gives '{name}' two new names, as case is ignored. Remove one.")
        return self

    def __bool__(self) -> bool:
        return any(names for _, names in self)

    def __or__(self, other: "Renames") -> "Renames":
        """Return the entries of both. Where they share a key, `other` decides."""
        merged = {}
        for section, names in other:
            replaced = {name.strip().lower() for name in names}
            kept = {name: new for name, new in getattr(self, section).items() if name.strip().lower() not in replaced}
            merged[section] = kept | names
        return Renames(**merged)


RenamesLike = Renames | Mapping[str, Any] | str | PathLike[str]


def load_renames(given: RenamesLike | None) -> Renames:
    """Read renames from a dict of the section's keys, or from a TOML file that has a [data.rename] section."""
    if given is None or isinstance(given, Renames):
        return given or Renames()
    if isinstance(given, Mapping):
        return validated(Renames, given, folder=Path(), source="rename")
    data = read_toml(Path(given)).get("data")
    if not isinstance(data, Mapping) or "rename" not in data:
        raise StudyError(f"{given} has no [data.rename] section.", "Start it with a line such as [data.rename.codes].")
    return validated(Renames, data["rename"], folder=Path(), source=f"{given}, [data.rename]")
