"""The shapes that every layer shares: the timeline, the charts that moments see, and the cohort."""

from forechart.timeline.cohort import Cohort, FlowStep
from forechart.timeline.ledger import Ledger, TableAccount
from forechart.timeline.records import ShardTask, Timeline
from forechart.timeline.visibility import Chart, Charts
from forechart.timeline.writer import TimelineWriter

__all__ = ["Chart", "Charts", "Cohort", "FlowStep", "Ledger", "ShardTask", "TableAccount", "Timeline", "TimelineWriter"]
