"""Names for the data's tables that say nothing of the user's files, which may be named after a project or a patient."""

import re

from forechart.study import Study

_MAPPED_TABLE = re.compile(r".* \(((?:subjects|stays|events|notes) \d+)\)", re.DOTALL)


def shareable_name(table: str, study: Study) -> str:
    """Return the name by which a report knows one of the ledger's tables.

    "lab_pull.csv (events 2)" becomes "events 2", for the study's second ``[[data.events]]``. A file that the task
    reads becomes "task table 1". A format's own names, such as "LABEVENTS", and any other text stay as they are.
    """
    if mapped := _MAPPED_TABLE.fullmatch(table):
        return mapped[1]
    task_files = list(dict.fromkeys(path.name for path in study.task.input_files())) if study.task else []
    if table in task_files:
        return f"task table {task_files.index(table) + 1}"
    return table
