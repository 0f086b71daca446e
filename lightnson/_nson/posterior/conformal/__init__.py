"""Split conformal prediction: sets whose coverage holds in finite samples."""
