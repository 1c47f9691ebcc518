"""One module per verb, the steps that they share, and the run folder."""
