"""Implements `ensemble plan`, which shows what a run would do, without a job."""
