// Vectors as wide as the target's registers, by the extension that GCC and Clang share.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>

#ifndef MANOPT_VECTOR_BYTES
#if defined(__AVX512F__)
#define MANOPT_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define MANOPT_VECTOR_BYTES 32
#else
#define MANOPT_VECTOR_BYTES 16
#endif
#endif

namespace manopt {

template <class T, int kBytes>
struct VectorOf {
  // Neither compiler takes a dependent vector_size in an alias.
  typedef T Type __attribute__((vector_size(kBytes)));  // NOLINT(modernize-use-using)
};

template <class T>
struct Simd {
  using V = typename VectorOf<T, MANOPT_VECTOR_BYTES>::Type;
  static constexpr int kWidth = MANOPT_VECTOR_BYTES / sizeof(T);

  static V splat(double a) { return static_cast<T>(a) - V{}; }
  static V nan() { return splat(std::numeric_limits<double>::quiet_NaN()); }

  static V sqrt(V a) {
    for (int i = 0; i < kWidth; ++i) a[i] = std::sqrt(a[i]);
    return a;
  }

  // As torch's: exact at both ends.
  static V lerp(V a, V b, T weight) {
    return weight < static_cast<T>(0.5) ? a + weight * (b - a) : b - (b - a) * (1 - weight);
  }

  template <int kBytes = MANOPT_VECTOR_BYTES>
  static T total(typename VectorOf<T, kBytes>::Type a) {
    if constexpr (kBytes == 2 * sizeof(T)) {
      return a[0] + a[1];
    } else {
      typename VectorOf<T, kBytes / 2>::Type halves[2];
      std::memcpy(halves, &a, kBytes);
      return total<kBytes / 2>(halves[0] + halves[1]);
    }
  }
};

}  // namespace manopt
