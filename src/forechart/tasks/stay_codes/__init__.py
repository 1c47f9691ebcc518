"""The `stay_codes` task: forecast the diagnoses and procedures that each stay will be billed with."""
