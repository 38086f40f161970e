"""Read users' tables, and turn their columns into features."""
