"""BAGEL: one model that understands and draws images."""
