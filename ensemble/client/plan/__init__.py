"""`ensemble plan`: what a run would do, without a job."""
