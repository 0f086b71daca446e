"""`FeatureGraph` and `LogLinear`: learned energies from the features that users give."""
