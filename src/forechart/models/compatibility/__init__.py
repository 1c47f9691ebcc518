"""What a model's training data looked like, and whether new data gives the model what it relies on."""
