// The QR factorisations of `_triangles.py`, and solves with them, a problem at a time.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "blas.h"
#include "job.h"

namespace manopt {

class Triangles {
 public:
  explicit Triangles(const TrianglesJob& job)
      : job(job), k(job.columns), m(job.rows), scratch(k * m) {}

  // R of the columns that the operands point to.
  void factorise(Index problem) {
    for (Index j = 0; j < k; ++j) std::copy_n(job.operands[j] + problem * m, m, column(j));
    orthogonalise(job.result + problem * k * k);
  }

  // R of the first operand's rows above a diagonal, whose squares are the second operand.
  void damp(Index problem) {
    const Index n = k - 1;
    const double* upper = job.operands[0] + problem * k * k;
    std::fill(scratch.begin(), scratch.end(), 0.0);
    for (Index i = 0; i < n; ++i) {
      for (Index j = i; j < k; ++j) column(j)[i] = upper[i * k + j];
      column(i)[n + i] = std::sqrt(job.operands[1][problem * n + i]);
    }
    orthogonalise(job.result + problem * k * k);
  }

  // x ← R⁻¹x, or with `twice` R⁻¹R⁻ᵀx, for the first operand without its last row and column.
  void solve(Index problem, bool twice) const {
    const Index n = k - 1;
    const double* upper = job.operands[0] + problem * k * k;
    double* x = job.result + problem * n;
    for (Index i = 0; twice && i < n; ++i) {
      x[i] /= upper[i * k + i];
      add_multiple(x + i + 1, -x[i], upper + i * k + i + 1, n - i - 1);
    }
    for (Index i = n - 1; i >= 0; --i) {
      x[i] = (x[i] - dot(upper + i * k + i + 1, x + i + 1, n - i - 1)) / upper[i * k + i];
    }
  }

 private:
  const TrianglesJob& job;
  Index k;
  Index m;
  std::vector<double> scratch;

  double* column(Index j) { return scratch.data() + j * m; }

  // Modified Gram–Schmidt.
  void orthogonalise(double* upper) {
    std::fill_n(upper, k * k, 0.0);
    for (Index j = 0; j < k; ++j) {
      const double size = upper[j * k + j] = std::sqrt(dot(column(j), column(j), m));
      const double inverse = size > 0 ? 1 / size : 1;
      for (Index i = j + 1; i < k; ++i) {
        const double overlap = upper[j * k + i] = dot(column(i), column(j), m) * inverse;
        add_multiple(column(i), -overlap * inverse, column(j), m);
      }
    }
  }
};

}  // namespace manopt
