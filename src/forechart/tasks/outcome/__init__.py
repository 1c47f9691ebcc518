"""The `outcome` task: death, readmission, a long stay, ICU transfer or any event, defined in the study file."""
