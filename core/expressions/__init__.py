"""One expression graph for dynamics, certificates and networks, and formulas over it."""
