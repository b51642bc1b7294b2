// Elementwise operations on short arrays of cells.
#pragma once

#include "simd.h"

namespace fe {

// Sets target[i] = get_value(i) for i < count. The arrays are only a few cells long, so plain loops are faster than
// calls to memset or memcpy. The empty asm statements stop the compiler from substituting those calls.
template <class Cell, class Function> FE_INLINE void assign_cells(Cell* target, Index count, Function get_value) {
  constexpr int CHUNK_SIZE = 8;  // scalar cells go in fixed-size chunks, which the compiler vectorises
  Index i = 0;
  if constexpr (std::is_scalar_v<Cell>) {
    for (; i + CHUNK_SIZE <= count; i += CHUNK_SIZE) {
      Cell chunk[CHUNK_SIZE];
  FE_UNROLL for (int j = 0; j < CHUNK_SIZE; ++j) chunk[j] = get_value(i + j);
      FE_UNROLL for (int j = 0; j < CHUNK_SIZE; ++j) target[i + j] = chunk[j];
      asm("");
    }
  }
  for (; i < count; ++i) {
    target[i] = get_value(i);
    asm("");
  }
}

template <class Cell> FE_INLINE void zero_cells(Cell* target, Index count) {
  assign_cells(target, count, [](Index) { return Cell{}; });
}

template <class Cell> FE_INLINE void copy_cells(const Cell* source, Index count, Cell* target) {
  assign_cells(target, count, [=](Index i) { return source[i]; });
}

// target += source
template <class Cell> FE_INLINE void add_cells(const Cell* source, Index count, Cell* target) {
  assign_cells(target, count, [=](Index i) { return target[i] + source[i]; });
}

// target += a * b
template <class Cell> FE_INLINE void add_cell_products(const Cell* a, const Cell* b, Index count, Cell* target) {
  assign_cells(target, count, [=](Index i) { return target[i] + a[i] * b[i]; });
}

// target[row] += factors * rows[row], for `row_count` rows of `width` cells
template <class Cell>
FE_INLINE void add_row_products(const Cell* factors, const Cell* rows, Index row_count, Index width, Cell* target) {
  if (width == 1) {
    return assign_cells(target, row_count, [=, factor = *factors](Index i) { return target[i] + factor * rows[i]; });
  }
  for (Index row = 0; row < row_count; ++row) add_cell_products(factors, rows + row * width, width, target + row * width);
}

}  // namespace fe
