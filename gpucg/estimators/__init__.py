"""The scikit-learn face, and saving and loading."""
