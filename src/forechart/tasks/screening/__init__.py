"""The `screening` task: matched cases and controls, scored on each day that they are seen."""
