"""Check one Lyapunov function against a range of gains for an inverted pendulum."""

import dyncert
from dyncert.functions import sin

x, y, u = dyncert.symbols("x y u")
for gain in (0.5, 2, 3):
    problem = dyncert.Problem(
        system={"time": "continuous", "states": [x, y], "inputs": [u], "dynamics": [y, sin(x) + u]},
        sets={"domain": {x: [-1, 1], y: [-1, 1]}},
        spec={"kind": "stability"},
        candidate={"controller": -gain * x - 2 * y, "function": 3 * x**2 + x * y + y**2},
    )
    result = dyncert.run(problem, timeout=60)
    print(f"gain {gain}: {result.verdict};", result.reason or f"volume {result.region.volume:.3f}")
