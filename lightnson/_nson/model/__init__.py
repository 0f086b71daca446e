"""What a fit produces: an ensemble of members, each a network and a graph of kernel mixtures."""
