"""The [task] section for `kind = "outcome"`: the outcome, its moments and its window."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from forechart.study.section import Day, Duration, OneOrMore, Section, as_list, duration, duration_or, suggestion
from forechart.study.table_sections import StayType
from forechart.study.tasks import RedactableSettings

NamedOutcome = Literal["death", "readmission", "long_stay", "icu_transfer"]
_NAMED_OUTCOMES = ["death", "readmission", "long_stay", "icu_transfer"]
DISCHARGE = "discharge"
STAY, HOSPITAL_STAY = "stay", "hospital_stay"
_MIN_INTERVAL = timedelta(minutes=15)
_MAX_CODES_IN_A_LABEL = 3


class Event(Section):
    """An event that counts as the outcome: one of some codes, perhaps with a bound on its value."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    code: Annotated[tuple[Annotated[str, Field(pattern=r"\S")], ...], OneOrMore] = Field(
        min_length=1, description="The codes that count as the event. An ICD code includes the codes below it."
    )
    above: float | None = Field(
        None,
        description="The event counts only if its value is strictly above this number. If `above` is greater than "
        "`below`, a value may meet either bound.",
    )
    below: float | None = Field(
        None,
        description="The event counts only if its value is strictly below this number. If `below` is greater than "
        "`above`, a value must lie between the two.",
    )
    unit: str | None = Field(
        None,
        description="The unit in which the bounds are given. It is required if the code's values come in several "
        "units.",
    )

    @model_validator(mode="after")
    def _sensible_bounds(self) -> Self:
        if self.unit and not self.has_bound:
            raise ValueError("`unit` is that of a bound. Add `above` or `below`.")
        if self.has_bound and self.above == self.below:
            raise ValueError("`above` and `below` are the same.")
        return self

    @property
    def has_bound(self) -> bool:
        return self.above is not None or self.below is not None

    @property
    def is_a_range(self) -> bool:
        """Whether a value must meet both bounds. Where no value could, it must meet either."""
        return self.above is not None and self.below is not None and self.above < self.below

    def in_words(self, max_codes: int | None = None) -> str:
        listed = self.code[:max_codes]
        codes = " or ".join([*listed, *([f"{len(self.code) - len(listed)} more"] if listed != self.code else [])])
        bounds = [f"{side} {at:g}" for side, at in (("above", self.above), ("below", self.below)) if at is not None]
        return " ".join(filter(None, [codes, (" and " if self.is_a_range else " or ").join(bounds), self.unit]))


def _name_or_events(given: Any) -> Any:
    """Accept a named outcome, an event, or a list of events or of bare codes."""
    if isinstance(given, str):
        if given not in _NAMED_OUTCOMES:
            hint = suggestion(given, _NAMED_OUTCOMES)
            raise ValueError(f"'{given}' is no outcome. {hint} For an event, write {{ code = \"{given}\" }}.")
        return given
    events = as_list(given)
    if isinstance(events, list | tuple) and events and not any(isinstance(one, Mapping | Event) for one in events):
        if any(one in _NAMED_OUTCOMES for one in events):
            raise ValueError("a study has one named outcome. Write a study for each.")
        return [{"code": events}]
    return events


class Definition(Section):
    """What is predicted and when. A key that is None takes the default that suits the outcome."""

    outcome: NamedOutcome | tuple[Event, ...] = Field(
        description="The outcome to predict. Give one of the four names, an event such as "
        '`{ code = "LAB/50912", above = 1.5 }`, or a list of events of which any one counts.'
    )
    name: str | None = Field(
        None,
        min_length=1,
        description="The outcome's label in predictions and reports. By default, the label is made from `outcome`.",
    )
    at: Annotated[tuple[Annotated[str, duration_or(DISCHARGE)], ...], OneOrMore] | None = Field(
        None,
        min_length=1,
        description='When to predict, as durations from the start of the stay or as `"discharge"`. Each time is '
        'reported separately. The default is `"24h"`, or `"discharge"` for readmission.',
    )
    every: Duration | None = Field(
        None,
        description="An interval at which to predict, in place of `at`. The first moment is one interval after the "
        "start of the stay, and all moments are reported together.",
    )
    within: Annotated[str, duration_or(STAY, HOSPITAL_STAY)] | None = Field(
        None,
        description='The window in which the outcome must occur. `"stay"` is the rest of the stay, and '
        '`"hospital_stay"` is the rest of the admission that holds an ICU stay or follows an emergency visit. The '
        'default is `"30d"` for readmission or for a prediction at discharge, and otherwise `"stay"`.',
    )
    gap: Duration = Field("0h", description="The time between the moment of prediction and the start of the window.")
    until_discharge: bool = Field(
        False, description="Whether a window that is a duration also ends when the stay does."
    )
    longer_than: Duration | None = Field(
        None,
        description="The length that a stay must exceed to count as a long stay. By default, it is the duration in "
        '`within` if there is one, and otherwise `"7d"`.',
    )
    washout: Duration | None = Field(
        None,
        description="For an outcome that is an event, a patient is also left out if they had the event within this "
        "time before they arrived.",
    )
    stay_types: Annotated[tuple[Literal[StayType, "icu"], ...], OneOrMore] = Field(
        ("inpatient",),
        min_length=1,
        description='The types of stay to study. The type `"icu"` follows ICU stays, and cannot be listed with other '
        "types.",
    )
    at_risk_only: bool = Field(
        True,
        description="Whether the moments after the outcome's onset are left out. With `false`, an event or an ICU "
        "transfer is predicted again after it has happened.",
    )

    @field_validator("outcome", mode="wrap")
    @classmethod
    def _name_the_faulty_key(cls, given: Any, _: Any) -> Any:
        """Validate events by themselves, or their errors would come with those of every named outcome."""
        outcome = _name_or_events(given)
        if isinstance(outcome, str):
            return outcome
        if not isinstance(outcome, list | tuple) or not outcome:
            raise ValueError(f'give one of {", ".join(_NAMED_OUTCOMES)}, or an event such as {{ code = "LAB/50912" }}.')
        return tuple(Event.model_validate(event) for event in outcome)

    @field_validator("at")
    @classmethod
    def _in_time_order(cls, at: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if at is None:
            return None
        order = {time: timedelta.max if time == DISCHARGE else duration(time) for time in at}
        if len(set(order.values())) < len(at):
            raise ValueError("a time is listed twice.")
        return tuple(sorted(at, key=order.__getitem__))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        is_long_stay, is_readmission = self.outcome == "long_stay", self.outcome == "readmission"
        has_own_length = self.within not in (None, STAY, HOSPITAL_STAY)
        faults = {
            "`at` and `every` each say when to predict. Keep one.": self.at and self.every,
            "`every` must be at least a quarter of an hour.": self.every and duration(self.every) < _MIN_INTERVAL,
            "`within` must be longer than 0h.": has_own_length and not duration(self.within or ""),
            'stay_types = "icu" cannot be listed with other types.': self.in_icu and len(self.stay_types) > 1,
            'Patients are already in the ICU with stay_types = "icu". For a return there, use "readmission".': (
                self.in_icu and self.outcome == "icu_transfer"
            ),
            '`longer_than` is only for outcome = "long_stay".': self.longer_than and not is_long_stay,
            "`longer_than` and `within` each give the length of a long stay. Keep one.": (
                self.longer_than and has_own_length
            ),
            "A long stay is judged by its own length alone, and is known by discharge.": is_long_stay
            and (DISCHARGE in self.times or self.until_discharge or self.within == HOSPITAL_STAY),
            "`washout` is only for an outcome that is an event.": self.washout and not self.events,
            "at_risk_only = false is only for an event or an ICU transfer, which can happen again.": (
                not self.at_risk_only and not self.events and self.outcome != "icu_transfer"
            ),
            "`until_discharge` cuts short a `within` that is a duration.": self.until_discharge and not self.length,
            'Nothing of a stay is left at its discharge. Set `within` to a duration, such as "30d".': (
                (DISCHARGE in self.times or is_readmission) and not is_long_stay and self._ends_with_own_stay
            ),
        }
        if fault := next((fault for fault, applies in faults.items() if applies), None):
            raise ValueError(fault)
        if is_long_stay and any(duration(time) + duration(self.gap) >= duration(self.long) for time in self.times):
            raise ValueError(f"A stay that is still open at `at` plus `gap` has already lasted {self.long}.")
        return self

    @property
    def _ends_with_own_stay(self) -> bool:
        can_go_on = self.window == HOSPITAL_STAY and self.stay_types != ("inpatient",)
        return self.ends_at_discharge and not can_go_on

    @property
    def events(self) -> tuple[Event, ...]:
        return () if isinstance(self.outcome, str) else self.outcome

    @property
    def in_icu(self) -> bool:
        return "icu" in self.stay_types

    @property
    def times(self) -> tuple[str, ...]:
        """The fixed times of prediction, of which a study with `every` has none."""
        if self.every:
            return ()
        return self.at or ((DISCHARGE,) if self.outcome == "readmission" else ("24h",))

    @property
    def window(self) -> str:
        """A duration, or the stay with which the window ends."""
        if self.outcome == "long_stay":
            return STAY
        follows_the_stay = self.outcome == "readmission" or DISCHARGE in self.times
        return self.within or ("30d" if follows_the_stay else STAY)

    @property
    def length(self) -> timedelta | None:
        """The window's length, or None if it lasts as long as a stay."""
        return None if self.window in (STAY, HOSPITAL_STAY) else duration(self.window)

    @property
    def ends_at_discharge(self) -> bool:
        return self.length is None or self.until_discharge

    @property
    def long(self) -> str:
        """The length that a long stay exceeds."""
        return self.longer_than or (self.within if self.within and self.within != STAY else "7d")

    @property
    def label(self) -> str:
        if self.name or isinstance(self.outcome, str):
            return self.name or str(self.outcome)
        return " or ".join(event.in_words(_MAX_CODES_IN_A_LABEL) for event in self.events)


class OutcomeSettings(Definition, RedactableSettings):
    """The [task] section for `kind = "outcome"`."""

    kind: Literal["outcome"] = Field(
        description="Predicts death, readmission, a long stay, an ICU transfer or any event that the data records."
    )
    data_ends: Day | None = Field(
        None,
        description="The last day that the extract covers. A moment whose window runs past that day is left out. By "
        "default, the day is found from the data's latest records.",
    )
    all_deaths_recorded: bool = Field(
        False,
        description="Whether the data has every death, even though it shows none outside hospital. With `true`, a "
        "patient with no recorded death counts as a survivor after discharge.",
    )

    @classmethod
    def task_class(cls) -> type[Any]:
        from forechart.tasks.outcome.task import OutcomeTask  # which imports this module

        return OutcomeTask

    def definition(self) -> Definition:
        """Return the keys that a model keeps."""
        return Definition.model_validate(self.model_dump(include=set(Definition.model_fields)))
