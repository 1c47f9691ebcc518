"""Tasks: what is predicted, for whom and when."""
