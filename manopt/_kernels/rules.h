// The built-in rules: from the gradient g and the slots, to the direction d and new slots.
#pragma once

#include <cmath>

#include "geometry.h"
#include "job.h"
#include "spaces.h"

namespace manopt {

// Second moments with one number a point, which is a tensor of one entry.
template <class Space>
struct PerPoint : Lanes<typename Space::T, 1, Space::kBytes> {
  using V = typename Space::V;
  const Space& space;
  explicit PerPoint(const Space& space)
      : Lanes<typename Space::T, 1, Space::kBytes>(1), space(space) {}
  void square_of(V* out, const V* a) const { *out = dot(space, a, a); }
  V spread(const V* moment) const { return *moment; }
};

template <class Space>
struct PerElement : Space {
  using V = typename Space::V;
  explicit PerElement(const Space& space) : Space(space) {}
  void square_of(V* out, const V* a) const {
    this->map(out, [=](auto at) { return at(a) * at(a); });
  }
  const V* spread(const V* moment) const { return moment; }
};

// What depends on the number of the step.
struct Schedule {
  double first_bias;
  double second_bias;
  double share;

  Schedule(const Job& job, double step)
      : first_bias(-std::expm1(step * std::log(job.first))),
        second_bias(-std::expm1(step * std::log(job.second))),
        share(step > 1 ? 1 - job.dampening : 1) {}
};

template <class Space, class Moments>
struct Rules {
  using T = typename Space::T;
  using V = typename Space::V;
  const Space& space;
  Moments moments;
  const Work<V>& work;
  const Job& job;
  const Schedule& schedule;

  void direction() const {
    switch (job.rule) {
      case Rule::momentum: return momentum();
      case Rule::rmsprop: return rmsprop();
      case Rule::adam: return adam();
      default: return space.map(work.d, [g = work.g](auto at) { return at(g); });
    }
  }

 private:
  template <class Where>
  static void average(const Where& where, V* mean, const V* value, double decay) {
    const T weight = static_cast<T>(1 - decay);
    where.map(mean, [=](auto at) { return Space::lerp(at(mean), at(value), weight); });
  }

  // out = a·first + b·second
  void combine(V* out, double a, const V* first, double b, const V* second) const {
    space.map(out, [=, p = static_cast<T>(a), q = static_cast<T>(b)](auto at) {
      return p * at(first) + q * at(second);
    });
  }

  // d = a / ((√(square / second_bias) + eps)·first_bias)
  void over_root(const V* a, const V* square, double first_bias, double second_bias) const {
    V* factor = work.spare[0];
    moments.map(factor, [=, eps = static_cast<T>(job.eps), first = static_cast<T>(first_bias),
                         second = static_cast<T>(1 / second_bias)](auto at) {
      return 1 / ((Space::sqrt(at(square) * second) + eps) * first);
    });
    space.map(work.d, [a, by = moments.spread(factor)](auto at) { return at(a) * at(by); });
  }

  V* second_moment() const {
    moments.square_of(work.spare[0], work.g);
    average(moments, work.moments[0], work.spare[0], job.second);
    return work.moments[0];
  }

  void momentum() const {
    V* v = work.vectors[0];
    combine(v, schedule.share, work.g, job.first, v);
    combine(work.d, job.variant ? 1 : 0, work.g, job.variant ? job.first : 1, v);
  }

  void rmsprop() const {
    V* square = second_moment();
    if (job.variant) {
      V* variance = work.spare[1];
      average(space, work.vectors[0], work.g, job.second);
      moments.square_of(variance, work.vectors[0]);
      moments.map(variance, [=](auto at) {
        const V difference = at(square) - at(variance);
        return difference < 0 ? -difference : difference;
      });
      square = variance;
    }
    over_root(work.g, square, 1, 1);
    if (job.first > 0) {
      V* v = work.vectors[job.vectors - 1];
      combine(v, 1, work.d, job.first, v);
      space.map(work.d, [v](auto at) { return at(v); });
    }
  }

  void adam() const {
    average(space, work.vectors[0], work.g, job.first);
    V* square = second_moment();
    if (job.variant) {
      V* peak = work.moments[1];
      moments.map(peak, [=](auto at) { return at(square) > at(peak) ? at(square) : at(peak); });
      square = peak;
    }
    over_root(work.vectors[0], square, schedule.first_bias, schedule.second_bias);
  }
};

}  // namespace manopt
