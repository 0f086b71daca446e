"""`Head`: the paper's graph of kernel mixtures, as a function of its parameters."""
