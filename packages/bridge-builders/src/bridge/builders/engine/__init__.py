"""Oumi on Bridge's loop.

`translation` turns an Oumi config into a Bridge one, whose `oumi` section holds what Bridge has no key for.
The tasks read that section, and take their model and rows from it or from a script.
"""
