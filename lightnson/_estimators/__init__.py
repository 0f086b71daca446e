"""`NSON`: an ensemble of networks with heads, and all that fits one."""
