"""Crashes, stalls and load, on any backend.

pytest --pyargs xipc.stress --xipc-backend=NAME [--xipc-long] [--xipc-seed=N]
"""
