// The GEMM's microkernels. They take long to compile, so they have a translation unit of their own.
#include "gemm.h"

namespace fe {
namespace {

// Returns the number of accumulator rows that fit in registers beside one row of B and one broadcast scalar of A.
constexpr int get_block_rows(int vector_count) {
  const int accumulator_registers = REGISTER_COUNT - vector_count - 1;
  return std::min(8, accumulator_registers / vector_count);
}

// The microkernel: computes the ROWS x VECTORS block of C that starts at (row, column).
template <class T, int ROWS, int VECTORS>
FE_INLINE void run_gemm_block(const GemmParams<T>& params, Index row, Index column) {
  // A small block splits its sum into independent dependency chains, to hide the latency of the additions.
  constexpr int CHAINS = std::clamp(8 / (ROWS * VECTORS), 1, 4);
  const Index a_row_stride = params.a_row_stride;
  const Index a_column_stride = params.a_column_stride;
  const Index ldb = params.ldb;
  const T* a = params.a + row * a_row_stride;
  const Vec<T>* b = params.b + column;
  Vec<T> sums[CHAINS][ROWS][VECTORS];
  FE_UNROLL for (int chain = 0; chain < CHAINS; ++chain) {
    FE_UNROLL for (int i = 0; i < ROWS; ++i) {
      const Vec<T> initial = chain == 0 && params.row_bias ? broadcast(params.row_bias[row + i]) : Vec<T>{};
      FE_UNROLL for (int j = 0; j < VECTORS; ++j) sums[chain][i][j] = initial;
    }
  }

  // Adds the outer product of a column of A and a row of B, and advances to the next pair.
  auto accumulate_term = [&](int chain) __attribute__((always_inline)) {
    if constexpr (VECTORS <= BLOCK_VECTORS) {
      FE_UNROLL for (int i = 0; i < ROWS; ++i) {
        const Vec<T> scalar = broadcast(a[i * a_row_stride]);
        FE_UNROLL for (int j = 0; j < VECTORS; ++j) sums[chain][i][j] += scalar * b[j];
      }
    } else {  // a wide block keeps the column of A in registers, and not the row of B
      FE_UNROLL for (int j = 0; j < VECTORS; ++j) {
        FE_UNROLL for (int i = 0; i < ROWS; ++i) sums[chain][i][j] += broadcast(a[i * a_row_stride]) * b[j];
      }
    }
    a += a_column_stride;
    b += ldb;
  };
  Index remaining = params.k;
  if constexpr (VECTORS <= BLOCK_VECTORS && ROWS == get_block_rows(VECTORS)) {
    if (PrefetchStream* prefetch = params.prefetch; prefetch && prefetch->address < prefetch->end) {
      const Index bytes_per_term = prefetch->bytes_per_term;
      uintptr_t address = prefetch->address;
      for (; remaining > 0; --remaining) {
        __builtin_prefetch(reinterpret_cast<const void*>(address), /*rw=*/0, /*locality=*/2);
        address += bytes_per_term;
        accumulate_term(0);
      }
      prefetch->address = address;
    }
  }
  for (; remaining >= CHAINS; remaining -= CHAINS) {
    FE_UNROLL for (int chain = 0; chain < CHAINS; ++chain) accumulate_term(chain);
  }
  if constexpr (CHAINS > 1) {
    for (; remaining > 0; --remaining) accumulate_term(0);
  }

  const Index ldc = params.ldc;
  const Index ld_addend = params.ld_addend;
  Vec<T>* c = params.c + row * ldc + column;
  if (const Vec<T>* addend = params.addend) {
    FE_UNROLL for (int i = 0; i < ROWS; ++i) {
      FE_UNROLL for (int j = 0; j < VECTORS; ++j) sums[0][i][j] += addend[(row + i) * ld_addend + column + j];
    }
  }
  auto store_block = [&](auto epilogue) __attribute__((always_inline)) {
    FE_UNROLL for (int i = 0; i < ROWS; ++i) {
      FE_UNROLL for (int j = 0; j < VECTORS; ++j) {
        FE_UNROLL for (int chain = 1; chain < CHAINS; ++chain) sums[0][i][j] += sums[chain][i][j];
        c[i * ldc + j] = epilogue(sums[0][i][j]);
      }
    }
  };
  if (params.apply_relu) {
    store_block([](Vec<T> sum) { return Elementary<T>::clamp_min(sum, 0); });
  } else {
    store_block([](Vec<T> sum) { return sum; });
  }
}

// Computes rows [row, m) of a panel of VECTORS columns, in blocks of ROWS and one smaller block for the remainder.
template <class T, int VECTORS, int ROWS = get_block_rows(VECTORS)>
FE_INLINE void run_gemm_panel(const GemmParams<T>& params, Index row, Index column) {
  for (; row + ROWS <= params.m; row += ROWS) run_gemm_block<T, ROWS, VECTORS>(params, row, column);
  if constexpr (ROWS > 1) {
    if (row < params.m) run_gemm_panel<T, VECTORS, ROWS - 1>(params, row, column);
  }
}

// Computes a panel for k <= MAX_SMALL_K, as in a first layer with few inputs. The whole panel of B fits in registers,
// so each row of C is stored as soon as it is summed.
template <class T, int VECTORS, bool HAS_ADDEND, int K = MAX_SMALL_K>
void run_gemm_panel_small_k(const GemmParams<T> params, Index column) {
  if constexpr (K > 1) {
    if (params.k < K) return run_gemm_panel_small_k<T, VECTORS, HAS_ADDEND, K - 1>(params, column);
  }
  Vec<T> b[K][VECTORS];
  FE_UNROLL for (int p = 0; p < K; ++p) {
    FE_UNROLL for (int j = 0; j < VECTORS; ++j) b[p][j] = params.b[p * params.ldb + column + j];
  }
  for (Index row = 0; row < params.m; ++row) {
    T a[K];
    const T bias = params.row_bias ? params.row_bias[row] : 0;
    FE_UNROLL for (int p = 0; p < K; ++p) a[p] = params.a[row * params.a_row_stride + p * params.a_column_stride];
    FE_UNROLL for (int j = 0; j < VECTORS; ++j) {
      Vec<T> sum = broadcast(bias);
      if constexpr (HAS_ADDEND) sum += params.addend[row * params.ld_addend + column + j];
      FE_UNROLL for (int p = 0; p < K; ++p) sum += a[p] * b[p][j];
      params.c[row * params.ldc + column + j] = params.apply_relu ? Elementary<T>::clamp_min(sum, 0) : sum;
    }
  }
}

// Computes columns [column, n) of C, in panels of VECTORS and narrower panels for the remainder.
template <class T, int VECTORS = BLOCK_VECTORS>
__attribute__((noinline)) void run_gemm_columns(const GemmParams<T>& params, Index column = 0) {
  for (; column + VECTORS <= params.n; column += VECTORS) {
    // Switch to narrower panels early if the last panel would be one vector wide, which is slow.
    if (VECTORS > 2 && params.n - column == VECTORS + 1) break;
    if (params.k <= MAX_SMALL_K && !params.addend) {
      run_gemm_panel_small_k<T, VECTORS, /*HAS_ADDEND=*/false>(params, column);
    } else if (params.k <= MAX_SMALL_K) {
      run_gemm_panel_small_k<T, VECTORS, /*HAS_ADDEND=*/true>(params, column);
    } else {
      run_gemm_panel<T, VECTORS>(params, 0, column);
    }
  }
  if constexpr (VECTORS > 1) {
    if (column < params.n) run_gemm_columns<T, VECTORS - 1>(params, column);
  }
}

// Returns the width of the widest block of `row_count` rows that fits in registers beside one column of A and one
// vector of B.
constexpr int get_wide_block_vectors(int row_count) { return std::min(8, (REGISTER_COUNT - row_count - 1) / row_count); }

template <class T, int ROWS, int VECTORS>
__attribute__((noinline)) void run_wide_block(const GemmParams<T>& params, Index column) {
  run_gemm_block<T, ROWS, VECTORS>(params, 0, column);
}

// Computes columns [column, n) of a C that has only ROWS rows. Such a product is bound by the loads of B and by the
// latency of the additions, so it uses wide blocks, which read B sequentially.
template <class T, int ROWS, int VECTORS = get_wide_block_vectors(ROWS)>
FE_INLINE void run_gemm_few_rows(const GemmParams<T>& params, Index column = 0) {
  // The last two blocks have similar widths.
  auto has_next_block = [&] {
    const Index remaining = params.n - column;
    return remaining == VECTORS || remaining >= 2 * VECTORS - 1;
  };
  for (; has_next_block(); column += VECTORS) run_wide_block<T, ROWS, VECTORS>(params, column);
  if (column == params.n) return;
  if constexpr (VECTORS > 1) run_gemm_few_rows<T, ROWS, VECTORS - 1>(params, column);
}

}  // namespace

template <class T> void run_gemm(const GemmParams<T>& params) {
  switch (params.m) {
    case 1: return run_gemm_few_rows<T, 1>(params);
    case 2: return run_gemm_few_rows<T, 2>(params);
    case 3: return run_gemm_few_rows<T, 3>(params);
  }
  // With 16 registers, a full block has too few rows for these, and the block of the remaining rows would be slow.
  const bool fits_narrow_block = params.m > get_block_rows(BLOCK_VECTORS) && params.m <= get_block_rows(2);
  if (REGISTER_COUNT == 16 && fits_narrow_block) return run_gemm_columns<T, 2>(params);
  run_gemm_columns(params);
}

template void run_gemm(const GemmParams<float>&);
template void run_gemm(const GemmParams<double>&);

}  // namespace fe
