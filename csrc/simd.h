// The vector type of this build's instruction set, with lane shuffles, transposes and horizontal sums.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define FE_INLINE inline __attribute__((always_inline))
#define FE_UNROLL _Pragma("GCC unroll 32")

namespace fe {

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64, REGISTER_COUNT = 32;
#elif defined(__AVX2__)
constexpr int VECTOR_BYTES = 32, REGISTER_COUNT = 16;
#elif defined(__aarch64__)
constexpr int VECTOR_BYTES = 16, REGISTER_COUNT = 32;
#else
constexpr int VECTOR_BYTES = 16, REGISTER_COUNT = 16;
#endif
constexpr int CACHE_LINE_BYTES = 64;

template <class T> struct VectorOf {
  typedef T type __attribute__((vector_size(VECTOR_BYTES)));
};
template <class T> using Vec = typename VectorOf<T>::type;
// The unsigned integer vector with the same lane width as Vec<T>.
template <class T> using Bits = Vec<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
template <class T> constexpr int LANES = VECTOR_BYTES / sizeof(T);

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Returns the number of vectors needed to hold `scalar_count` values of type T.
template <class T> constexpr Index count_vectors(Index scalar_count) { return ceil_div(scalar_count, LANES<T>); }

template <class T> FE_INLINE Vec<T> broadcast(T value) { return value - Vec<T>{}; }

template <class T> FE_INLINE Vec<T> make_lane_indices() {
  Vec<T> indices{};
  for (int lane = 0; lane < LANES<T>; ++lane) indices[lane] = T(lane);
  return indices;
}

// Shuffles within a segment of 16 bytes are cheaper than shuffles across segments.
template <class T> constexpr int SEGMENT_LANES = 16 / sizeof(T);

// Within each span of SPAN lanes, interleaves the lower (HALF = 0) or upper (HALF = 1) halves of two vectors, in runs
// of RUN lanes. Indices below LANES select from the first vector, and the others from the second.
template <class T, int SPAN, int RUN, int HALF> constexpr int get_interleave_index(int lane) {
  const int run = lane % SPAN / RUN;
  return lane / SPAN * SPAN + HALF * SPAN / 2 + run / 2 * RUN + lane % RUN + run % 2 * LANES<T>;
}

template <class T, int SPAN, int RUN, int HALF, int... I>
FE_INLINE Vec<T> interleave_halves(Vec<T> a, Vec<T> b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, get_interleave_index<T, SPAN, RUN, HALF>(I)...);
#else
  return __builtin_shuffle(a, b, Bits<T>{get_interleave_index<T, SPAN, RUN, HALF>(I)...});
#endif
}

// Treats each span of rows[0], rows[RUN], ..., rows[SPAN - RUN] as a square matrix of runs, and transposes it.
template <class T, int SPAN, int RUN> FE_INLINE void transpose_runs(Vec<T>* rows) {
  constexpr int N = SPAN / RUN;
  constexpr int PASS_COUNT = __builtin_ctz(N);  // log2(N)
  constexpr auto lanes = std::make_integer_sequence<int, LANES<T>>{};
  FE_UNROLL for (int pass = 0; pass < PASS_COUNT; ++pass) {
    Vec<T> shuffled[N];
    FE_UNROLL for (int i = 0; i < N / 2; ++i) {
      shuffled[2 * i] = interleave_halves<T, SPAN, RUN, 0>(rows[i * RUN], rows[(i + N / 2) * RUN], lanes);
      shuffled[2 * i + 1] = interleave_halves<T, SPAN, RUN, 1>(rows[i * RUN], rows[(i + N / 2) * RUN], lanes);
    }
    FE_UNROLL for (int i = 0; i < N; ++i) rows[i * RUN] = shuffled[i];
  }
}

// Sets rows[0] to the sum of the rows that transpose_runs would produce. Overwrites the other rows.
template <class T, int SPAN, int RUN> FE_INLINE void sum_transposed_runs(Vec<T>* rows) {
  constexpr int PASS_COUNT = __builtin_ctz(SPAN / RUN);
  constexpr auto lanes = std::make_integer_sequence<int, LANES<T>>{};
  FE_UNROLL for (int pass = 1; pass <= PASS_COUNT; ++pass) {
    const int half = SPAN >> pass;
    FE_UNROLL for (int i = 0; i < half; i += RUN) {
      const Vec<T> lower = interleave_halves<T, SPAN, RUN, 0>(rows[i], rows[i + half], lanes);
      const Vec<T> upper = interleave_halves<T, SPAN, RUN, 1>(rows[i], rows[i + half], lanes);
      rows[i] = lower + upper;
    }
  }
}

// Transposes a LANES x LANES block in place.
template <class T> FE_INLINE void transpose_block(Vec<T> (&rows)[LANES<T>]) {
  constexpr int SEGMENT = SEGMENT_LANES<T>;
  FE_UNROLL for (int i = 0; i < LANES<T>; i += SEGMENT) transpose_runs<T, SEGMENT, 1>(rows + i);
  FE_UNROLL for (int i = 0; i < SEGMENT; ++i) transpose_runs<T, LANES<T>, SEGMENT>(rows + i);
}

// Returns the vector whose lane i is the sum of the lanes of rows[i]. Overwrites `rows`.
template <class T> FE_INLINE Vec<T> sum_lanes_per_row(Vec<T> (&rows)[LANES<T>]) {
  constexpr int SEGMENT = SEGMENT_LANES<T>;
  FE_UNROLL for (int i = 0; i < LANES<T>; i += SEGMENT) sum_transposed_runs<T, SEGMENT, 1>(rows + i);
  sum_transposed_runs<T, LANES<T>, SEGMENT>(rows);
  return rows[0];
}

// Writes the transpose of the dense matrix source[row_count][column_count] to `target`.
// Each row of `target` is zero-padded to a whole number of vectors.
template <class T> void transpose_padded(const T* source, Index row_count, Index column_count, Vec<T>* target) {
  constexpr int N = LANES<T>;
  const Index stride = count_vectors<T>(row_count);
  if (column_count < N) {
    std::fill_n(target, column_count * stride, Vec<T>{});
    for (Index column = 0; column < column_count; ++column) {
      for (Index row = 0; row < row_count; ++row) {
        reinterpret_cast<T*>(target + column * stride)[row] = source[row * column_count + column];
      }
    }
    return;
  }
  for (Index row = 0; row < row_count; row += N) {
    for (Index next_column = 0; next_column < column_count; next_column += N) {
      // The last block overlaps the previous one, so that it stays in bounds.
      const Index column = std::min(next_column, column_count - N);
      Vec<T> block[N];
      FE_UNROLL for (int i = 0; i < N; ++i) {
        block[i] = Vec<T>{};
        if (row + i < row_count) std::memcpy(&block[i], source + (row + i) * column_count + column, VECTOR_BYTES);
      }
      transpose_block<T>(block);
      FE_UNROLL for (int i = 0; i < N; ++i) target[(column + i) * stride + row / N] = block[i];
    }
  }
}

template <class T, int BYTES = VECTOR_BYTES, class V> FE_INLINE T sum_lanes(V vector) {
  if constexpr (BYTES == 2 * sizeof(T)) {
    return vector[0] + vector[1];
  } else {
    typedef T Half __attribute__((vector_size(BYTES / 2)));
    Half halves[2];
    std::memcpy(halves, &vector, BYTES);
    return sum_lanes<T, BYTES / 2>(halves[0] + halves[1]);
  }
}

}  // namespace fe
