"""Leak checks: signs that a model could tell the outcome from how the data was made, and not from the patient."""
