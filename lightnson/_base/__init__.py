"""What every part uses: argument checks, size limits, progress and scikit-learn's conventions."""
