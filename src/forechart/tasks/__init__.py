"""Tasks: from a timeline to moments with outcomes and splits."""
