"""The parts of the controllers that plan: their paths, costs, limits and solver."""
