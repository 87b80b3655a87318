// The formulas of `manifolds/`, in the coordinates in which each manifold keeps its momentum.
//
// `retract` goes from x along the step d to y. It answers zero for each point that it vouches for,
// and NaN for one that is left to the plain path: after a very long step, or near the range's end.
#pragma once

#include <cmath>
#include <limits>
#include <utility>

#include "job.h"
#include "spaces.h"

namespace manopt {

template <class Space, class V>
V dot(const Space& space, const V* a, const V* b) {
  return space.sum([=](auto at) { return at(a) * at(b); });
}

template <class Space>
struct Sphere {
  using V = typename Space::V;
  const Space& space;
  Work<V>& work;

  Sphere(const Space& space, Work<V>& work, const Job& /*job*/) : space(space), work(work) {}

  void gradient(V* a) const { to_tangent(a); }
  void to_tangent(V* a) const { remove_part(a, work.x); }
  void transport(V* v) const { remove_part(v, work.y); }

  V retract() const {
    V* y = work.y;
    space.map(y, [x = work.x, d = work.d](auto at) { return at(x) + at(d); });
    const V square = dot(space, y, y);
    space.map(y, [y, factor = 1 / Space::sqrt(square)](auto at) { return at(y) * at(factor); });
    return square > Space::splat(1e-24) ? square - square : Space::nan();
  }

 private:
  void remove_part(V* a, const V* unit) const {
    const V along = dot(space, unit, a);
    space.map(a, [=](auto at) { return at(a) - at(along) * at(unit); });
  }
};

// Stiefel, Grassmann and the rotations, with the polar retraction.
template <class Space>
struct Frames {
  using T = typename Space::T;
  using V = typename Space::V;
  const Space& space;
  Work<V>& work;
  const Job& job;

  Frames(const Space& space, Work<V>& work, const Job& job) : space(space), work(work), job(job) {}

  void gradient(V* a) const { job.skew ? turn_of(a, a) : to_tangent(a); }
  void to_tangent(V* a) const { project(a, work.x); }

  void transport(V* v) const {
    if (job.skew) return;
    if (job.shape == Shape::grassmann || job.rows > job.columns) return project(v, work.y);
    turn_of(work.spare[1], v);
    space.map(v, [](auto) { return V{}; });
    space.add_product(v, v, Space::splat(1), work.y, work.spare[1]);
  }

  // Newton–Schulz, with the coefficients and bounds of `newton_schulz.py`.
  V retract() const {
    if (job.skew) {
      space.add_product(work.y, work.x, Space::splat(1), work.x, work.d);
    } else {
      space.map(work.y, [x = work.x, d = work.d](auto at) { return at(x) + at(d); });
    }
    const double eps = std::numeric_limits<T>::epsilon();
    const V goal = Space::splat(std::sqrt(eps) + static_cast<double>(job.columns) * eps);
    V* error = work.spare[0];
    V verdict = Space::nan();
    auto active = V{} == V{};
    for (int iteration = 0; iteration < 12 && any(active); ++iteration) {
      space.gram(error, work.y, work.y, 1);
      const V defect = Space::sqrt(dot(space.square(), error, error));
      const V top = static_cast<T>(1.01) * Space::sqrt(1 + defect);
      const V c = defect < Space::splat(0.2) ? Space::splat(0.5) : 1 / (top * top + top);
      active &= defect < Space::splat(100);
      space.add_product(work.d, work.y, active ? -c : V{}, work.y, error);
      std::swap(work.d, work.y);
      verdict = (active & (defect < goal)) ? V{} : verdict;
      active &= defect >= goal;
    }
    return verdict;
  }

 private:
  template <class Mask>
  bool any(Mask flags) const {
    bool found = false;
    for (int k = 0; k < space.count; ++k) found |= flags[k] != 0;
    return found;
  }

  // out = skew(xᵀa)
  void turn_of(V* out, const V* a) const {
    space.gram(work.spare[0], work.x, a, 0);
    space.symmetrize(out, work.spare[0], -1);
  }

  void project(V* a, const V* frame) const {
    V* overlap = work.spare[0];
    space.gram(overlap, frame, a, 0);
    if (job.shape == Shape::stiefel) {
      space.symmetrize(work.spare[1], overlap, 1);
      overlap = work.spare[1];
    }
    space.add_product(a, a, Space::splat(-1), frame, overlap);
  }
};

// Both models. The point's place in the ball is b = shrink·x, and its gap from the rim 1 − c|b|².
template <class Space>
struct Hyperbolic {
  using T = typename Space::T;
  using V = typename Space::V;
  const Space& space;
  Work<V>& work;
  bool hyperboloid;
  T c;
  V least_gap;
  V shrink = Space::splat(1);
  V gap{};
  V new_gap{};
  V chord_by_b{};  // c times the products of the chord from b to the new point.
  V chord_by_chord{};

  // On the hyperboloid the formulas see the last n entries alone.
  Hyperbolic(const Space& space, Work<V>& work, const Job& job)
      : space(space),
        work(work),
        hyperboloid(job.shape == Shape::hyperboloid),
        c(static_cast<T>(job.curvature)),
        least_gap(Space::splat(job.least_gap)) {
    if (hyperboloid) space.exchange_first(work.x, V{});
    const V square = c * dot(space, work.x, work.x);
    if (hyperboloid) shrink = 1 / (1 + Space::sqrt(1 + square));
    gap = hyperboloid ? 2 * shrink : 1 - square;
  }

  void gradient(V* a) const {
    if (!hyperboloid)
      return space.map(a, [a, half = gap / 2](auto at) { return at(a) * at(half); });
    const V time = space.exchange_first(a, V{});
    const V along = c * shrink * dot(space, work.x, a) + std::sqrt(c) * time;
    space.map(a, [a, along, x = work.x](auto at) { return at(a) + at(along) * at(x); });
  }

  void to_tangent(V* /*a*/) const {}  // Every vector of coordinates is tangent.

  V retract() {
    V* chord = work.d;
    V* y = work.y;
    const V* x = work.x;
    const V ww = c * dot(space, chord, chord);
    const V half = 1 / (Space::sqrt(ww + 1) + 1);
    const V uu = ww * half * half;
    const V bu = c * half * shrink * dot(space, x, chord);
    const V factor = gap / (1 + 2 * bu + uu * (1 - gap));
    new_gap = 2 * factor * half;
    space.map(chord, [=, of_w = factor * half, of_x = factor * uu * shrink](auto at) {
      return at(of_w) * at(chord) + at(of_x) * at(x);
    });
    chord_by_b = factor * (bu + uu * (1 - gap));
    chord_by_chord = c * dot(space, chord, chord);
    const V grow = hyperboloid ? 2 / new_gap : Space::splat(1);
    space.map(y, [=, of_x = shrink](auto at) { return (at(of_x) * at(x) + at(chord)) * at(grow); });
    if (hyperboloid) space.exchange_first(y, Space::sqrt(dot(space, y, y) + 1 / c));
    return ((new_gap > least_gap) & (gap > least_gap)) ? new_gap - new_gap : Space::nan();
  }

  void transport(V* w) const {
    const V* x = work.x;
    const V* chord = work.d;
    const V bw = shrink * dot(space, x, w);
    const V dw = dot(space, chord, w);
    const V p = gap - chord_by_b;
    const V factor = 2 * c / (gap * new_gap + chord_by_chord);
    const V of_chord = factor * (bw * (chord_by_b - p) - dw * (1 - gap));
    const V of_x = factor * (dw * gap - bw * chord_by_chord) * shrink;
    space.map(w, [=](auto at) { return at(w) + at(of_chord) * at(chord) + at(of_x) * at(x); });
  }
};

}  // namespace manopt
