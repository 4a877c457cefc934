"""Oumi's builder functions."""
