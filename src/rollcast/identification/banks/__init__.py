"""The closed-form candidates: filter-bank models, fitted by regularised least squares."""
