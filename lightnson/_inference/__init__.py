"""The exact engine and the particle engine, in the model's units."""
