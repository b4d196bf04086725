"""When each row was sampled: its order, its clock, and the even grid that it is brought to."""
