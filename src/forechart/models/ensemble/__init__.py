"""The ensemble: a weighted mean of the logits of a study's other models."""
