"""BERT and its close relatives in 8-bit integers, on the CPU."""
