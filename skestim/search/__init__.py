"""scikit-learn's searches, with their fits trained together."""
