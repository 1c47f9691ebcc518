"""Normalise codes from any system, describe ICD codes, and map ICD-9 to ICD-10."""
