"""The papers' tables and figures, drawn from our runs beside the published values."""
