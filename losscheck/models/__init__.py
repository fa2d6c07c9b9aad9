"""Toy models and their views; loading and scoring real models."""
