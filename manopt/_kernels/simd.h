// Vectors as wide as the target's registers, by the extension that GCC and Clang share.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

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

// A loop that is written out. Arrays that only such loops index stay in registers.
template <int kCount, class Action>
[[gnu::always_inline]] inline void repeat(Action action) {
  if constexpr (kCount > 0) {
    repeat<kCount - 1>(action);
    action(kCount - 1);
  }
}

// Neither compiler takes a dependent vector_size in an alias.
// NOLINTBEGIN(modernize-use-using)
template <class T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
  typedef T Unaligned __attribute__((vector_size(kBytes), aligned(sizeof(T))));
};
// NOLINTEND(modernize-use-using)

template <class T, int kSize = MANOPT_VECTOR_BYTES>
struct Simd {
  using V = typename VectorOf<T, kSize>::Type;
  static constexpr int kBytes = kSize;
  static constexpr int kWidth = kSize / sizeof(T);

  static V read(const T* a) {
    return *reinterpret_cast<const typename VectorOf<T, kSize>::Unaligned*>(a);
  }
  static void write(T* a, V value) {
    *reinterpret_cast<typename VectorOf<T, kSize>::Unaligned*>(a) = value;
  }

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

  static T total(V a) {
    if constexpr (kWidth == 2) {
      return a[0] + a[1];
    } else {
      typename Simd<T, kSize / 2>::V halves[2];
      std::memcpy(halves, &a, kSize);
      return Simd<T, kSize / 2>::total(halves[0] + halves[1]);
    }
  }

  // Exchanges the blocks off the diagonal, then those within each block, and so on.
  template <int kBlock = kWidth / 2>
  [[gnu::always_inline]] static void transpose(V* rows) {
    for (int i = 0; i < kWidth; ++i) {
      if ((i & kBlock) == 0) {
        exchange<kBlock>(rows[i], rows[i + kBlock], std::make_index_sequence<kWidth>());
      }
    }
    if constexpr (kBlock > 1) transpose<kBlock / 2>(rows);
  }

 private:
  template <int kBlock, std::size_t... kLane>
  [[gnu::always_inline]] static void exchange(V& upper, V& lower,
                                              std::index_sequence<kLane...> /*lanes*/) {
    const V a = upper;
    const V b = lower;
    upper = shuffled<(kLane & kBlock ? kWidth + kLane - kBlock : kLane)...>(a, b);
    lower = shuffled<(kLane & kBlock ? kWidth + kLane : kLane + kBlock)...>(a, b);
  }

  template <int... kFrom>
  static V shuffled(V a, V b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kFrom...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){kFrom...});
#endif
  }
};

}  // namespace manopt
