"""What is done to a chart before a screening model reads it: redaction, code mapping and derived events."""
