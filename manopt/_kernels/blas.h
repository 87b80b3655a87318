// Short vectors of doubles, for which a call of BLAS costs more than its arithmetic.
#pragma once

#include <algorithm>

#include "job.h"
#include "simd.h"

namespace manopt {

using Doubles = Simd<double, std::min(MANOPT_VECTOR_BYTES, 32)>;
constexpr Index kDoubles = Doubles::kWidth;

inline double dot(const double* a, const double* b, Index size) {
  Doubles::V part{};
  Index i = 0;
  for (; i + kDoubles <= size; i += kDoubles) part += Doubles::read(a + i) * Doubles::read(b + i);
  double total = Doubles::total(part);
  for (; i < size; ++i) total += a[i] * b[i];
  return total;
}

inline void add_multiple(double* to, double factor, const double* a, Index size) {
  Index i = 0;
  for (; i + kDoubles <= size; i += kDoubles) {
    Doubles::write(to + i, Doubles::read(to + i) + factor * Doubles::read(a + i));
  }
  for (; i < size; ++i) to[i] += factor * a[i];
}

}  // namespace manopt
