"""Holds the parts of `assignment.py`: what each job holds, its room and turnover, and what is recalled from it."""
