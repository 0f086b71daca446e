"""`Forecaster`: an `NSON` on windows of many series, each in a frame of its own."""
