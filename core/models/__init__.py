"""What a model is made of, known without loading its weights."""
