"""`ensemble --on HOST`: what both ends of its connection share."""
