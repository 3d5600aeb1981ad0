"""`scan`: a loop whose step is recorded once, and then runs and is differentiated as one op."""
