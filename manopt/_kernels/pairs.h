// The products of `lbfgs.py` with its pairs, under the plain inner product, a problem at a time.
#pragma once

#include <algorithm>
#include <cmath>

#include "blas.h"
#include "job.h"

namespace manopt {

class Memory {
 public:
  Memory(const PairsJob& job, Index problem)
      : m(job.pairs),
        n(job.width),
        steps(job.steps + problem * m * n),
        changes(job.changes + problem * m * n),
        inverse(job.inverse + problem * m * m) {}

  // α = R⁻¹Sᵀg, and g ← g − Yα.
  void reduce(double* g, double* alpha) const {
    double along[kMostPairs];
    for (Index i = 0; i < m; ++i) along[i] = dot(steps + i * n, g, n);
    for (Index i = 0; i < m; ++i) alpha[i] = dot(inverse + i * m, along, m);
    for (Index i = 0; i < m; ++i) add_multiple(g, -alpha[i], changes + i * n, n);
  }

  // r ← r + SR⁻ᵀ(α − Yᵀr).
  void expand(double* r, const double* alpha) const {
    double weights[kMostPairs];
    std::fill_n(weights, m, 0.0);
    for (Index i = 0; i < m; ++i) {
      add_multiple(weights, alpha[i] - dot(changes + i * n, r, n), inverse + i * m, m);
    }
    for (Index i = 0; i < m; ++i) add_multiple(r, weights[i], steps + i * n, n);
  }

  // Puts the pair in `slot`, and its scaled y in `newest`; unless its curvature is not positive.
  void learn(const double* s, const double* y, double* newest, Index& slot) const {
    const double root = std::sqrt(dot(s, y, n));
    if (!(root > 0 && std::isfinite(root))) return;
    for (Index e = 0; e < n; ++e) {
      steps[slot * n + e] = s[e] / root;
      newest[e] = changes[slot * n + e] = y[e] / root;
    }
    double along[kMostPairs];
    for (Index i = 0; i < m; ++i) along[i] = i == slot ? 0 : dot(steps + i * n, newest, n);
    std::fill_n(inverse + slot * m, m, 0.0);
    for (Index i = 0; i < m; ++i) {
      inverse[i * m + slot] = (i == slot ? 1 : 0) - dot(inverse + i * m, along, m);
    }
    slot = (slot + 1) % m;
  }

 private:
  Index m;
  Index n;
  double* steps;
  double* changes;
  double* inverse;
};

}  // namespace manopt
