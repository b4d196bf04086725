"""The papers' systems, data sets and tables; and sweeps."""
