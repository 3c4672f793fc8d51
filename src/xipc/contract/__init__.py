"""The rules that every backend must keep, as tests across real processes.

pytest --pyargs xipc.contract --xipc-backend=NAME
"""
