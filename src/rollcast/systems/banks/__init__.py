"""Filter-bank models: regressions on filtered readings and inputs, fitted in closed form."""
