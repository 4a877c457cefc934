"""Oumi's data sets on `bridge.data`.

    opening (where the rows are) -> shapes (what they mean) -> encoding -> Bridge's index -> mixing -> building

A training run reads the mixture straight from the indexes. The builders turn it into a data set.
"""
