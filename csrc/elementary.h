// Vectorised elementary functions, accurate to a few ULP. All of them propagate NaN.
#pragma once

#include <array>
#include <cmath>
#include <limits>

#include "simd.h"

namespace fe {

template <class T> struct Elementary {
  using V = Vec<T>;
  static constexpr bool IS_FLOAT32 = sizeof(T) == 4;
  static constexpr int MANTISSA_BITS = std::numeric_limits<T>::digits - 1;
  static constexpr int EXPONENT_BIAS = std::numeric_limits<T>::max_exponent - 1;

  // Both clamps return x if it is NaN. So do vmaxps and vminps with this operand order, but the compiler does not
  // select them for the portable expression.
  static FE_INLINE V clamp_min(V x, T low) {
#if defined(__AVX2__)
    if constexpr (IS_FLOAT32) {
      asm("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(broadcast(low)));
      return x;
    }
#endif
    return x < low ? broadcast(low) : x;
  }
  static FE_INLINE V clamp_max(V x, T high) {
#if defined(__AVX2__)
    if constexpr (IS_FLOAT32) {
      asm("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(broadcast(high)));
      return x;
    }
#endif
    return x > high ? broadcast(high) : x;
  }

  static FE_INLINE V abs(V x) {
    const Bits<T> sign_mask = Bits<T>(broadcast(T(-0.0)));
    return V(Bits<T>(x) & ~sign_mask);
  }

  static constexpr double compute_inverse_factorial(int n) { return n < 2 ? 1 : compute_inverse_factorial(n - 1) / n; }

  // Returns the sum of x^(n - FIRST) / n! for n from FIRST to LAST, by Horner's rule.
  template <int FIRST, int LAST> static FE_INLINE V sum_taylor_terms(V x) {
    constexpr T coefficient = T(compute_inverse_factorial(FIRST));
    if constexpr (FIRST == LAST) {
      return broadcast(coefficient);
    } else {
      return sum_taylor_terms<FIRST + 1, LAST>(x) * x + coefficient;
    }
  }

  // Returns (exp(r) - 1 - r) / r^2, for |r| <= ln(2) / 2.
  static FE_INLINE V compute_exp_remainder(V r) {
    if constexpr (IS_FLOAT32) {
      // A minimax polynomial. The relative error of the resulting exp(r) is 4e-9.
      return (((0.00138146128f * r + 0.00836871006f) * r + 0.041668389f) * r + 0.166665211f) * r + 0.49999994f;
    } else {
      return sum_taylor_terms<2, 13>(r);
    }
  }

  // exp(x) = scale * exp(r), where x = n ln(2) + r and scale = 2^n.
  struct ExpParts {
    V scale, r;

    FE_INLINE V compute_reduced_expm1() const { return compute_exp_remainder(r) * (r * r) + r; }
    FE_INLINE V compute_reduced_exp() const { return (compute_exp_remainder(r) * r + 1) * r + 1; }
  };
  static FE_INLINE ExpParts split_exp(V x) {
    // Adding this constant rounds to an integer n, and leaves n + EXPONENT_BIAS in the low mantissa bits.
    constexpr T ROUNDING_OFFSET = T(3ull << (MANTISSA_BITS - 1)) + EXPONENT_BIAS;
    constexpr long double LN2 = 0.693147180559945309417232121458L;
    constexpr T LN2_HIGH = T(0.693145751953125);
    constexpr T LN2_LOW = T(1.42860682030941723212e-6L);
    const V shifted = x * T(1 / LN2) + ROUNDING_OFFSET;
    const V n = shifted - ROUNDING_OFFSET;
    return {V(Bits<T>(shifted) << MANTISSA_BITS), x - n * LN2_HIGH - n * LN2_LOW};
  }

  // Requires x <= 0. Results below the normal range are flushed to 0.
  static FE_INLINE V exp_nonpositive(V x) {
    constexpr T MIN_ARGUMENT = IS_FLOAT32 ? -88 : -709;
    const ExpParts parts = split_exp(clamp_min(x, MIN_ARGUMENT));
    return parts.scale * parts.compute_reduced_expm1() + parts.scale;
  }

  static FE_INLINE V tanh(V x) {
    if constexpr (IS_FLOAT32) {
      // The minimax rational approximation of degrees 9 and 8 on [-9, 9]. Its relative error is 3e-8. As a quotient
      // and a remainder over a monic denominator, it takes 8 multiplications instead of 10.
      x = clamp_max(clamp_min(x, -9), 9);
      const V x2 = x * x;
      const V remainder = ((19.2223015f * x2 + 3912.79004f) * x2 + 161193.188f) * x2 + 1259243.25f;
      const V denominator = (((x2 + 421.672455f) * x2 + 33172.4414f) * x2 + 598576.625f) * x2 + 1281274.12f;
      return x * (remainder / denominator + 0.0171945058f);
    } else {
      // tanh(x) = expm1(2x) / (expm1(2x) + 2)
      const ExpParts parts = split_exp(clamp_max(clamp_min(x + x, -40), 40));
      const V expm1 = parts.scale * parts.compute_reduced_expm1() + (parts.scale - 1);
      return expm1 / (expm1 + 2);
    }
  }

  // Returns 1 + exp(-x).
  static FE_INLINE V compute_sigmoid_denominator(V x) {
    constexpr T OVERFLOW_ARGUMENT = IS_FLOAT32 ? 89 : 710;  // makes the scale infinite, and so the sigmoid 0
    const ExpParts parts = split_exp(clamp_max(clamp_min(-x, -40), OVERFLOW_ARGUMENT));
    return parts.scale * parts.compute_reduced_exp() + 1;
  }

  static FE_INLINE V sigmoid(V x) { return 1 / compute_sigmoid_denominator(x); }

  // Requires x in [0, 1]. Sums the series of 2 atanh(z), where z = x / (2 + x).
  static FE_INLINE V log1p(V x) {
    constexpr int LAST_TERM = IS_FLOAT32 ? 7 : 16;
    const V z = x / (2 + x);
    const V z2 = z * z;
    V sum{};
    FE_UNROLL for (int n = LAST_TERM; n >= 0; --n) sum = sum * z2 + T(2.0 / (2 * n + 1));
    return sum * z;
  }

  // Returns the sum of (-x2)^((n - FIRST) / 2) / n! for n = FIRST, FIRST + 2, ..., LAST.
  template <int FIRST, int LAST> static FE_INLINE V sum_alternating_terms(V x2) {
    constexpr T coefficient = T(compute_inverse_factorial(FIRST));
    if constexpr (FIRST == LAST) {
      return broadcast(coefficient);
    } else {
      return coefficient - sum_alternating_terms<FIRST + 2, LAST>(x2) * x2;
    }
  }

  // Returns sin(x + QUADRANT * pi / 2), from x = n pi / 2 + r with |r| <= pi / 4.
  template <int QUADRANT> static FE_INLINE V compute_shifted_sine(V x) {
    // The first two parts of pi / 2 have so few bits that their products with n are exact up to MAX_ARGUMENT.
    constexpr T HALF_PI_HIGH = IS_FLOAT32 ? 0x1.92p0 : 0x1.921fb544p0;
    constexpr T HALF_PI_MIDDLE = IS_FLOAT32 ? 0x1.fb4p-12 : 0x1.0b4611a6p-34;
    constexpr T HALF_PI_LOW = IS_FLOAT32 ? 0x1.4442d2p-24 : 0x1.3198a2e037073p-69;
    constexpr T MAX_ARGUMENT = IS_FLOAT32 ? 8192 : 1e6;
    constexpr T ROUNDING_OFFSET = T(3ull << (MANTISSA_BITS - 1));  // leaves n in the low mantissa bits
    constexpr int DEGREE = IS_FLOAT32 ? 9 : 17;
    const V shifted = x * T(0.636619772367581343076L) + ROUNDING_OFFSET;
    const V n = shifted - ROUNDING_OFFSET;
    const V r = x - n * HALF_PI_HIGH - n * HALF_PI_MIDDLE - n * HALF_PI_LOW;
    const V r2 = r * r;
    const V sine = r - r * r2 * sum_alternating_terms<3, DEGREE>(r2);
    const V cosine = sum_alternating_terms<0, DEGREE + 1>(r2);
    const Bits<T> quadrant = Bits<T>(shifted) + QUADRANT;
    const Bits<T> sign_mask = (quadrant & 2) << (8 * sizeof(T) - 2);
    V result = V(Bits<T>((quadrant & 1) == 0 ? sine : cosine) ^ sign_mask);
    if (sum_lanes<T>(abs(x) > MAX_ARGUMENT ? broadcast(T(1)) : V{}) == 0) return result;
    for (int lane = 0; lane < LANES<T>; ++lane) {
      if (std::abs(x[lane]) > MAX_ARGUMENT) result[lane] = QUADRANT ? std::cos(x[lane]) : std::sin(x[lane]);
    }
    return result;
  }
  static FE_INLINE V sin(V x) { return compute_shifted_sine<0>(x); }
  static FE_INLINE V cos(V x) { return compute_shifted_sine<1>(x); }

  // The Mills ratio of the standard normal distribution, (1 - cdf(x)) / pdf(x), for x >= 0. It is smooth in
  // t = 3 / (3 + x), so it is evaluated as a Chebyshev series in t, fitted to std::erfc on first use.
  class MillsRatio {
   public:
    static const MillsRatio& get_instance() {
      static const MillsRatio instance;
      return instance;
    }

    FE_INLINE V operator()(V x) const {
      const V t = 3 / (3 + clamp_max(x, T(MAX_X)));
      const V u = t * T(2 / (1 - MIN_T)) - T((1 + MIN_T) / (1 - MIN_T));  // maps [MIN_T, 1] to [-1, 1]
      // Clenshaw's recurrence: b1 and b2 are its terms n + 1 and n + 2.
      V b1{}, b2{};
      FE_UNROLL for (int n = TERM_COUNT - 1; n > 0; --n) {
        const V b0 = (u + u) * b1 + (coefficients_[n] - b2);
        b2 = b1;
        b1 = b0;
      }
      return u * b1 + (coefficients_[0] - b2);
    }

   private:
    static constexpr int TERM_COUNT = IS_FLOAT32 ? 10 : 24;
    static constexpr long double MAX_X = 14;
    static constexpr long double MIN_T = 3 / (3 + MAX_X);

    MillsRatio() {
      const long double pi = std::acos(-1.0L);
      for (int n = 0; n < TERM_COUNT; ++n) {
        long double sum = 0;
        for (int node = 0; node < TERM_COUNT; ++node) {
          const long double angle = pi * (node + 0.5L) / TERM_COUNT;
          const long double t = MIN_T + (1 - MIN_T) * (std::cos(angle) + 1) / 2;
          const long double x = 3 / t - 3;
          sum += std::cos(n * angle) * std::erfc(x / std::sqrt(2.0L)) * std::exp(x * x / 2) * std::sqrt(pi / 2);
        }
        coefficients_[n] = T(sum * (n ? 2 : 1) / TERM_COUNT);
      }
    }

    std::array<T, TERM_COUNT> coefficients_;
  };
};

}  // namespace fe
