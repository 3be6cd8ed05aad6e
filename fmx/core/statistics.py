"""How far a share measured on a sample can be trusted."""

import math


def wilson_interval(share: float, count: float, z: float = 1.96) -> tuple[float, float]:
    """Return the interval for a share of `count` trials: 95% by default."""
    centre = share + z * z / (2 * count)
    margin = z * math.sqrt(share * (1 - share) / count + z * z / (4 * count * count))
    return max(0.0, (centre - margin) / (1 + z * z / count)), min(1.0, (centre + margin) / (1 + z * z / count))


def is_clearly_more(won: int, lost: int, z: float = 3.0) -> bool:
    """Say whether one of two rivals beats the other beyond chance, from the trials on which they differ."""
    return won - lost > z * math.sqrt(won + lost)
