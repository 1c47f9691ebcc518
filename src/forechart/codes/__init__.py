"""Normalise codes from any system, and describe, group and translate ICD codes."""
