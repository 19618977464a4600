"""`ensemble report`: a session as one HTML page. The style and the scripts beside this file go into it."""
