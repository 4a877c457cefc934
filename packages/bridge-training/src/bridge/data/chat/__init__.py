"""Renders a chat as text, and finds the characters of it that the model must write.

template (renders) -> stops (what ends a turn) -> locating (where each message went) -> masks (what is trained)
"""
