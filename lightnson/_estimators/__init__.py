"""`NSON`, an ensemble of networks with heads; all that fits one; and its shells."""
