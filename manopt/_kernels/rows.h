// A group of larger points, one after another. See `spaces.h`.
#pragma once

#include <algorithm>
#include <cstring>

#include "job.h"
#include "simd.h"

namespace manopt {

// Each row is filled up to whole vectors by zeros.
template <class Real>
struct Rows : Simd<Real> {
  using T = Real;
  using V = typename Simd<T>::V;
  static constexpr int kWidth = Simd<T>::kWidth;
  // A sum takes this many terms at a time, so that its rounding does not grow with its length.
  static constexpr Index kTerms = 128;

  struct At {
    Index i;
    int lane;
    V operator()(const V* a) const { return a[i]; }
    V operator()(const V& number) const { return number[lane] - V{}; }
  };

  Index rows;
  Index columns;
  Index span;  // The vectors in a row, and in a point.
  Index size;
  int count = 1;

  Rows(Index rows, Index columns)
      : rows(rows), columns(columns), span((columns + kWidth - 1) / kWidth), size(rows * span) {}

  // As many as leave all of a step's tensors in the first cache.
  int capacity() const {
    return static_cast<int>(std::clamp<Index>(4096 / (size * MANOPT_VECTOR_BYTES), 1, kWidth));
  }
  Index footprint() const { return capacity() * size; }
  Rows square() const {
    Rows result(columns, columns);
    result.count = count;
    return result;
  }

  template <class Formula>
  void map(V* out, Formula formula) const {
    const Index length = size;
    for (int k = 0, end = count; k < end; ++k) {
      for (Index i = k * length; i < (k + 1) * length; ++i) out[i] = formula(At{i, k});
    }
  }

  template <class Formula>
  V sum(Formula formula) const {
    T totals[kWidth] = {};
    for (int k = 0; k < count; ++k) {
      V total{};
      V excess{};  // Of the total, by Kahan's compensation.
      for (Index i = k * size, end = i + size; i < end;) {
        V part{};
        for (const Index stop = std::min(i + kTerms, end); i < stop; ++i) part += formula(At{i, k});
        const V next = total + (part - excess);
        excess = (next - total) - (part - excess);
        total = next;
      }
      totals[k] = Simd<T>::total(total);
    }
    V result;
    std::memcpy(&result, totals, sizeof result);
    return result;
  }

  V exchange_first(V* a, V value) const {
    V old{};
    for (int k = 0; k < count; ++k) {
      V head = a[k * size];
      old[k] = head[0];
      head[0] = value[k];
      a[k * size] = head;
    }
    return old;
  }

  [[gnu::noinline]] void gram(V* out, const V* a, const V* b, T shift) const {
    const Index pitch = span * kWidth;
    for (int k = 0; k < count; ++k, out += columns * span, a += size, b += size) {
      for (Index r = 0; r < rows; r += kTerms) {
        const Product part{entries(a + r * span), 1, pitch, std::min(kTerms, rows - r),
                           b + r * span};
        multiply(columns, part, [=](Index i, V value) { out[i] = r ? out[i] + value : value; });
      }
      shift_diagonal(out, shift);
    }
  }

  void shift_diagonal(V* s, T shift) const {
    T* own = reinterpret_cast<T*>(s);
    for (Index i = 0; shift != 0 && i < columns; ++i) own[i * span * kWidth + i] -= shift;
  }

  void symmetrize(V* out, const V* s, T sign) const {
    const Index pitch = span * kWidth;
    std::memset(out, 0, sizeof(V) * count * columns * span);
    for (int k = 0; k < count; ++k) {
      T* __restrict to = reinterpret_cast<T*>(out + k * columns * span);
      const T* __restrict from = entries(s + k * columns * span);
      for (Index i = 0; i < columns; ++i) {
        for (Index j = 0; j < columns; ++j) to[i * pitch + j] = from[j * pitch + i];
      }
    }
    square().map(out, [=](auto at) { return (at(s) + sign * at(out)) / 2; });
  }

  [[gnu::noinline]] void add_product(V* out, const V* base, V factor, const V* a,
                                     const V* s) const {
    for (int k = 0; k < count; ++k, out += size, base += size, a += size, s += columns * span) {
      multiply(rows, Product{entries(a), span * kWidth, 1, columns, s},
               [=, own = factor[k]](Index i, V value) { out[i] = base[i] + own * value; });
    }
  }

  [[gnu::noinline, gnu::flatten]] void load(V* a, const T* from, const Job& job) const {
    const Index whole = job.column_stride == 1 ? columns / kWidth : 0;
    for (int k = 0; k < count; ++k) {
      for (Index r = 0; r < rows; ++r, a += span) {
        const T* row = from + k * job.point_stride + r * job.row_stride;
        for (Index i = 0; i < whole; ++i) a[i] = this->read(row + i * kWidth);
        if (whole == span) continue;
        a[span - 1] = V{};
        T* own = reinterpret_cast<T*>(a);
        for (Index c = whole * kWidth; c < columns; ++c) own[c] = row[c * job.column_stride];
      }
    }
  }

  [[gnu::noinline, gnu::flatten]] void store(T* to, const V* a, const Job& job,
                                             unsigned chosen) const {
    const Index whole = job.column_stride == 1 ? columns / kWidth : 0;
    for (int k = 0; k < count; ++k) {
      for (Index r = 0; (chosen >> k & 1) && r < rows; ++r) {
        const V* own = a + k * size + r * span;
        T* row = to + k * job.point_stride + r * job.row_stride;
        for (Index i = 0; i < whole; ++i) this->write(row + i * kWidth, own[i]);
        for (Index c = whole * kWidth; c < columns; ++c)
          row[c * job.column_stride] = entries(own)[c];
      }
    }
  }

 private:
  static const T* entries(const V* a) { return reinterpret_cast<const T*>(a); }

  // Row i of it is the sum over k < terms of a[i·down + k·along] times row k of b.
  struct Product {
    const T* a;
    Index down;
    Index along;
    Index terms;
    const V* b;
  };

  // Hands `put` each vector of the product, which is summed in tiles that stay in registers.
  template <class Put>
  void multiply(Index height, const Product& product, Put put) const {
    Index i = 0;
    if (span % 2 == 0) {
      for (; i + 4 <= height; i += 4) tiles<4, 2>(i, product, put);
    } else {
      for (; i + 8 <= height; i += 8) tiles<8, 1>(i, product, put);
      for (; i + 4 <= height; i += 4) tiles<4, 1>(i, product, put);
    }
    for (; i < height; ++i) tiles<1, 1>(i, product, put);
  }

  template <int kHigh, int kWide, class Put>
  void tiles(Index i, const Product& product, Put put) const {
    const auto [a, down, along, terms, b] = product;
    for (Index j = 0, step = span; j < step; j += kWide) {
      V sums[kHigh][kWide];
      repeat<kHigh * kWide>([&](int e) { sums[e / kWide][e % kWide] = V{}; });
      for (Index k = 0; k < terms; ++k) {
        for (int r = 0; r < kHigh; ++r) {
          const T entry = a[(i + r) * down + k * along];
          for (int c = 0; c < kWide; ++c) sums[r][c] += entry * b[k * step + j + c];
        }
      }
      for (int r = 0; r < kHigh; ++r) {
        for (int c = 0; c < kWide; ++c) put((i + r) * step + j + c, sums[r][c]);
      }
    }
  }
};

}  // namespace manopt
