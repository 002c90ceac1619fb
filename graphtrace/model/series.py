"""A figure over time, in a bounded number of points."""

from typing import NamedTuple

MOST_POINTS = 128


class Point(NamedTuple):
    time: float
    step: int
    bytes: int


class Series:
    """Each point is the highest of its stretch, and the stretches double."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._seconds_a_point = 0.0

    def add(self, point: Point) -> None:
        points = self.points
        if len(points) > 1 and points[-1].time < points[-2].time + self._seconds_a_point:
            points[-1] = max(point, points[-1])._replace(bytes=max(point.bytes, points[-1].bytes))
        elif not points or point.time >= points[-1].time:
            points.append(point)
        if len(points) > MOST_POINTS:
            pairs = zip(points[1::2], points[2::2], strict=True)
            points[1:] = [b._replace(bytes=max(a.bytes, b.bytes)) for a, b in pairs]
            self._seconds_a_point = (points[-1].time - points[0].time) / len(points)
