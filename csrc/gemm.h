// The matrix product (GEMM) that all kernels use. It broadcasts scalars of A against vectors of B.
#pragma once

#include "elementary.h"

namespace fe {

// Memory that one or more products prefetch a little at a time, between their multiplications.
struct PrefetchStream {
  uintptr_t address = 0, end = 0;
  Index bytes_per_term = 0;  // each full block advances by this for each of its k terms
};

// C = A B + row_bias + addend, optionally followed by ReLU. For i < m and j < n:
//   c[i * ldc + j] = sum over p < k of a[i * a_row_stride + p * a_column_stride] * b[p * ldb + j]
//                    + row_bias[i] + addend[i * ld_addend + j]
// n, ldb, ldc and ld_addend count vectors, not scalars.
template <class T> struct GemmParams {
  Index m, k, n;
  const T* a;
  Index a_row_stride, a_column_stride;
  const Vec<T>* b;
  Index ldb;
  Vec<T>* c;
  Index ldc;
  const T* row_bias = nullptr;     // optional
  const Vec<T>* addend = nullptr;  // optional; may equal c
  Index ld_addend = 0;
  bool apply_relu = false;
  PrefetchStream* prefetch = nullptr;  // optional
};

// The maximum width of a register block, in vectors.
constexpr int BLOCK_VECTORS = REGISTER_COUNT == 32 ? 4 : 3;

// The number of accumulators in a full register block.
constexpr int BLOCK_ACCUMULATORS = (REGISTER_COUNT - BLOCK_VECTORS - 1) / BLOCK_VECTORS * BLOCK_VECTORS;

// Up to this k, a whole panel of B fits in registers.
constexpr int MAX_SMALL_K = 4;

// Defined for float and double.
template <class T> void run_gemm(const GemmParams<T>& params);

// Like run_gemm, but splits a large k into slices so that each slice of B stays in the L1 cache.
template <class T> void run_gemm_sliced(GemmParams<T> params) {
  constexpr Index L1_BUDGET_VECTORS = 24 * 1024 / VECTOR_BYTES;
  const Index total_k = params.k;
  const Index slice_count = ceil_div(total_k * params.n, L1_BUDGET_VECTORS);
  // With one panel B is read sequentially, which tolerates a few misses.
  const Index max_unsliced_count = params.n <= BLOCK_VECTORS ? 2 : 1;
  if (slice_count <= max_unsliced_count) return run_gemm(params);
  const bool apply_relu = params.apply_relu;
  for (Index slice = 0; slice < slice_count; ++slice) {
    params.apply_relu = apply_relu && slice == slice_count - 1;
    params.k = total_k * (slice + 1) / slice_count - total_k * slice / slice_count;
    run_gemm(params);
    params.a += params.k * params.a_column_stride;
    params.b += params.k * params.ldb;
    // Later slices accumulate into C.
    params.row_bias = nullptr;
    params.addend = params.c;
    params.ld_addend = params.ldc;
  }
}

}  // namespace fe
