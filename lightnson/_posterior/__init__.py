"""What users ask of p(y | x), in their own units."""
