// Two ways to hold a group of points in the cache, behind one small algebra.
//
// In both, a `V*` is one tensor of the group, and a `V` is a number for each point, a lane each.
// A formula is a function of `at`, which gives either kind at the entries being worked on. No lane
// affects another, so a point's result does not depend on its group.
#pragma once

#include <algorithm>
#include <cstring>

#include "job.h"
#include "simd.h"

namespace manopt {

// For tiny points: entry i of all the group's points is one vector.
template <class Real, int kColumns>
struct Lanes : Simd<Real> {
  using T = Real;
  using V = typename Simd<T>::V;
  static constexpr int kWidth = Simd<T>::kWidth;

  struct At {
    Index i;
    V operator()(const V* a) const { return a[i]; }
    V operator()(V number) const { return number; }
  };

  Index rows;
  int count = kWidth;

  explicit Lanes(Index rows) : rows(rows) {}
  [[nodiscard]] int capacity() const { return kWidth; }
  [[nodiscard]] Index footprint() const { return rows * kColumns; }
  [[nodiscard]] Lanes square() const { return Lanes(kColumns); }

  template <class Formula>
  void map(V* out, Formula formula) const {
    for (Index r = 0, end = rows; r < end; ++r) {
      for (int c = 0; c < kColumns; ++c) out[r * kColumns + c] = formula(At{r * kColumns + c});
    }
  }

  template <class Formula>
  V sum(Formula formula) const {
    V totals[kColumns] = {};
    for (Index r = 0; r < rows; ++r) {
      for (int c = 0; c < kColumns; ++c) totals[c] += formula(At{r * kColumns + c});
    }
    for (int c = 1; c < kColumns; ++c) totals[0] += totals[c];
    return totals[0];
  }

  V exchange_first(V* a, V value) const {
    std::swap(a[0], value);
    return value;
  }

  // out = aᵀb − shift·I
  void gram(V* out, const V* a, const V* b, T shift) const {
    for (int i = 0; i < kColumns; ++i) {
      V row[kColumns] = {};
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
      V row[kColumns] = {};
      for (int k = 0; k < kColumns; ++k) {
        for (int j = 0; j < kColumns; ++j) row[j] += a[r + k] * s[k * kColumns + j];
      }
      for (int j = 0; j < kColumns; ++j) out[r + j] = base[r + j] + factor * row[j];
    }
  }

  // Lanes past the end repeat the last point.
  void load(V* a, const T* from, const Job& job) const {
    each_entry(job, [=, last = count - 1, stride = job.point_stride](Index i, Index offset) {
      V entry{};
      for (int k = 0; k < kWidth; ++k) entry[k] = from[offset + std::min(k, last) * stride];
      a[i] = entry;
    });
  }

  void store(T* to, const V* a, const Job& job, int lane) const {
    const T* own = reinterpret_cast<const T*>(a) + lane;
    each_entry(job, [=](Index i, Index offset) { to[offset] = own[i * kWidth]; });
  }

 private:
  // A vector, which a job has as one row, is here one column.
  template <class Action>
  void each_entry(const Job& job, Action action) const {
    const Index down = job.rows == 1 ? job.column_stride : job.row_stride;
    const Index across = job.column_stride;
    for (Index r = 0, end = rows; r < end; ++r) {
      for (int c = 0; c < kColumns; ++c) action(r * kColumns + c, r * down + c * across);
    }
  }
};

// For all others: the points lie one after another, each row filled up to whole vectors by zeros.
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
  [[nodiscard]] int capacity() const {
    return static_cast<int>(std::clamp<Index>(4096 / (size * MANOPT_VECTOR_BYTES), 1, kWidth));
  }
  [[nodiscard]] Index footprint() const { return capacity() * size; }
  [[nodiscard]] Rows square() const {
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
      for (Index i = k * size, end = i + size; i < end;) {
        V part{};
        for (const Index stop = std::min(i + kTerms, end); i < stop; ++i) part += formula(At{i, k});
        total += part;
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

  void gram(V* out, const V* a, const V* b, T shift) const {
    const Index pitch = span * kWidth;
    for (int k = 0; k < count; ++k, out += columns * span, a += size, b += size) {
      for (Index r = 0; r < rows; r += kTerms) {
        const Product part{entries(a + r * span), 1, pitch, std::min(kTerms, rows - r),
                           b + r * span};
        multiply(columns, part, [=](Index i, V value) { out[i] = r ? out[i] + value : value; });
      }
      T* diagonal = reinterpret_cast<T*>(out);
      for (Index i = 0; shift != 0 && i < columns; ++i) diagonal[i * pitch + i] -= shift;
    }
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

  void add_product(V* out, const V* base, V factor, const V* a, const V* s) const {
    for (int k = 0; k < count; ++k, out += size, base += size, a += size, s += columns * span) {
      multiply(rows, Product{entries(a), span * kWidth, 1, columns, s},
               [=, own = factor[k]](Index i, V value) { out[i] = base[i] + own * value; });
    }
  }

  void load(V* a, const T* from, const Job& job) const {
    const Index whole = job.column_stride == 1 ? columns / kWidth : 0;
    for (int k = 0; k < count; ++k) {
      for (Index r = 0; r < rows; ++r, a += span) {
        const T* row = from + k * job.point_stride + r * job.row_stride;
        for (Index i = 0; i < whole; ++i) a[i] = unaligned(row + i * kWidth);
        if (whole == span) continue;
        a[span - 1] = V{};
        T* own = reinterpret_cast<T*>(a);
        for (Index c = whole * kWidth; c < columns; ++c) own[c] = row[c * job.column_stride];
      }
    }
  }

  void store(T* to, const V* a, const Job& job, int lane) const {
    const Index whole = job.column_stride == 1 ? columns / kWidth : 0;
    a += lane * size;
    for (Index r = 0; r < rows; ++r, a += span, to += job.row_stride) {
      for (Index i = 0; i < whole; ++i) unaligned(to + i * kWidth) = a[i];
      for (Index c = whole * kWidth; c < columns; ++c) to[c * job.column_stride] = entries(a)[c];
    }
  }

 private:
  // NOLINTNEXTLINE(modernize-use-using)
  typedef T Loose __attribute__((vector_size(MANOPT_VECTOR_BYTES), aligned(sizeof(T))));
  static const Loose& unaligned(const T* a) { return *reinterpret_cast<const Loose*>(a); }
  static Loose& unaligned(T* a) { return *reinterpret_cast<Loose*>(a); }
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
      V sums[kHigh][kWide] = {};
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

// The tensors of one step.
template <class V>
struct Work {
  V* x;
  V* g;
  V* d;
  V* y;
  V* vectors[2];
  V* moments[2];
  V* spare[3];
  static constexpr int kTensors = 11;

  Work(V* memory, Index size)
      : x(memory), g(x + size), d(g + size), y(d + size),
        vectors{y + size, y + 2 * size}, moments{y + 3 * size, y + 4 * size},
        spare{y + 5 * size, y + 6 * size, y + 7 * size} {}
};

}  // namespace manopt
