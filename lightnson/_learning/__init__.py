"""What `CRF` and `LogLinear` share: the loss, its inference, the objective and the optimizers."""
