"""A model for llama.cpp: its weights in that runtime's types, its GGUF file, and trials of it."""
