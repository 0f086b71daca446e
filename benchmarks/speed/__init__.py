"""How fast training and queries are, on the CPU and on a card."""
