"""Episodes and data sets, in physical units."""
