"""Users' subclasses of built-in manifolds. Stored fixtures name these classes."""

import manopt


class Chordal(manopt.SpecialOrthogonal):
    def dist(self, x, y):
        return (x - y).norm(dim=(-2, -1))


class AlongGeodesics(manopt.SPD):
    def retract(self, x, v):
        return self.exp(x, v)


SUBCLASSES = [Chordal(3), AlongGeodesics(2), AlongGeodesics(2, metric="log-cholesky")]
