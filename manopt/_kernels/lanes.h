// A group of small points, one in each lane. See `spaces.h`.
#pragma once

#include <algorithm>
#include <cstring>

#include "job.h"
#include "simd.h"

namespace manopt {

// Entry i of all the group's points is one vector. With more than eight lanes,
// few points would have the entries to be loaded by transposing.
template <class Real, int kColumns, int kSize = std::min(MANOPT_VECTOR_BYTES, 32)>
struct Lanes : Simd<Real, kSize> {
  using T = Real;
  using V = typename Simd<T, kSize>::V;
  static constexpr int kWidth = Simd<T, kSize>::kWidth;

  struct At {
    Index i;
    V operator()(const V* a) const { return a[i]; }
    V operator()(V number) const { return number; }
  };

  Index rows;
  int count = kWidth;

  explicit Lanes(Index rows) : rows(rows) {}
  int capacity() const { return kWidth; }
  Index footprint() const { return rows * kColumns; }
  Lanes square() const { return Lanes(kColumns); }

  template <class Formula>
  void map(V* out, Formula formula) const {
    each([&](Index i, int /*chain*/) { out[i] = formula(At{i}); });
  }

  template <class Formula>
  V sum(Formula formula) const {
    V totals[kChains];
    repeat<kChains>([&](int c) { totals[c] = V{}; });
    each([&](Index i, int chain) { totals[chain] += formula(At{i}); });
    repeat<kChains - 1>([&](int c) { totals[0] += totals[c + 1]; });
    return totals[0];
  }

  V exchange_first(V* a, V value) const {
    std::swap(a[0], value);
    return value;
  }

  // out = aᵀb − shift·I
  void gram(V* out, const V* a, const V* b, T shift) const {
    for (int i = 0; i < kColumns; ++i) {
      V row[kColumns];
      repeat<kColumns>([&](int j) { row[j] = V{}; });
      for (Index r = 0; r < rows; ++r) {
        for (int j = 0; j < kColumns; ++j) row[j] += a[r * kColumns + i] * b[r * kColumns + j];
      }
      for (int j = 0; j < kColumns; ++j) out[i * kColumns + j] = i == j ? row[j] - shift : row[j];
    }
  }

  // out = (s + sign·sᵀ) / 2
  void symmetrize(V* out, const V* s, T sign) const {
    for (int i = 0; i < kColumns; ++i) {
      for (int j = 0; j < kColumns; ++j) {
        out[i * kColumns + j] = (s[i * kColumns + j] + sign * s[j * kColumns + i]) / 2;
      }
    }
  }

  // out = base + factor·as, where `out` may be `base`.
  void add_product(V* out, const V* base, V factor, const V* a, const V* s) const {
    for (Index r = 0, end = rows * kColumns; r < end; r += kColumns) {
      V row[kColumns];
      repeat<kColumns>([&](int j) { row[j] = V{}; });
      for (int k = 0; k < kColumns; ++k) {
        for (int j = 0; j < kColumns; ++j) row[j] += a[r + k] * s[k * kColumns + j];
      }
      for (int j = 0; j < kColumns; ++j) out[r + j] = base[r + j] + factor * row[j];
    }
  }

  // Lanes past the end repeat the last point.
  [[gnu::noinline, gnu::flatten]] void load(V* a, const T* from, const Job& job) const {
    const T* points[kWidth];
    repeat<kWidth>([&](int k) {
      points[k] = k == 0 ? from : points[k - 1] + (k < count ? job.point_stride : 0);
    });
    each_part(
        job,
        [&](Index i) {
          V block[kWidth];
          repeat<kWidth>([&](int k) { block[k] = this->read(points[k] + i); });
          this->transpose(block);
          repeat<kWidth>([&](int k) { a[i + k] = block[k]; });
        },
        [&](Index i, Index offset) {
          V entry{};
          for (int k = 0; k < kWidth; ++k) entry[k] = points[k][offset];
          a[i] = entry;
        });
  }

  // Writes the points whose bits are set in `chosen`.
  [[gnu::noinline, gnu::flatten]] void store(T* to, const V* a, const Job& job,
                                             unsigned chosen) const {
    const Index stride = job.point_stride;
    each_part(
        job,
        [&](Index i) {
          V block[kWidth];
          repeat<kWidth>([&](int k) { block[k] = a[i + k]; });
          this->transpose(block);
          for (int k = 0; k < kWidth; ++k) {
            if (chosen >> k & 1) this->write(to + k * stride + i, block[k]);
          }
        },
        [&](Index i, Index offset) {
          for (int k = 0; k < kWidth; ++k) {
            if (chosen >> k & 1) to[k * stride + offset] = reinterpret_cast<const T*>(a + i)[k];
          }
        });
  }

 private:
  // Independent sums, since each addition waits for the last.
  static constexpr int kChains = kColumns > 1 ? kColumns : 4;  // NOLINT(bugprone-branch-clone)

  template <class Action>
  [[gnu::always_inline]] void each(Action action) const {
    const Index end = rows * kColumns;
    Index i = 0;
    for (; i + kChains <= end; i += kChains) repeat<kChains>([&](int c) { action(i + c, c); });
    for (; kColumns == 1 && i < end; ++i) action(i, 0);
  }

  // Entries that lie side by side go to `block`, a vector's worth at a time; others to `single`.
  template <class Block, class Single>
  void each_part(const Job& job, Block block, Single single) const {
    // A vector, which a job has as one row, is here one column.
    const Index down = job.rows == 1 ? job.column_stride : job.row_stride;
    const Index across = job.column_stride;
    const Index end = rows * kColumns;
    Index i = 0;
    if (down == kColumns && (across == 1 || kColumns == 1) && end >= kWidth) {
      for (; i + kWidth <= end; i += kWidth) block(i);
      if (end - i > 2) return block(end - kWidth);
    }
    for (; i < end; ++i) single(i, i / kColumns * down + i % kColumns * across);
  }
};

}  // namespace manopt
