"""Weights by version: a publisher keeps snapshots, and subscribers take the newest."""
