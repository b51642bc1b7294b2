/* Types. Everything below the public functions works in the model's scaled units. */

#include <float.h>
#include <math.h>
#include <string.h>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "the input checks need NaN and infinity: add -fno-finite-math-only after -ffast-math or -Ofast"
#endif

/* The variables are the state, the controls with their history, and the coefficients, in that order. */
enum {
  STATE_DIM = PLANT_STATE_DIM,
  CONTROL_DIM = PLANT_CONTROL_DIM,
  COEFFICIENT_COUNT = PLANT_COEFFICIENT_COUNT,
  COEFFICIENT_OFFSET = STATE_DIM + PLANT_U_SIZE,
  VARIABLE_COUNT = COEFFICIENT_OFFSET + COEFFICIENT_COUNT
};

typedef float Real;

/* A state-sized value, and its Jacobian with respect to the variables. */
typedef struct {
  float value[STATE_DIM];
  float jacobian[STATE_DIM][VARIABLE_COUNT];
} Dual;

/* The offsets are into one net's weights. The matrix is [output_count][input_count]. */
typedef struct {
  int input_count, output_count, matrix_offset, bias_offset;
} Layer;

/* One input of the nets: a variable to a positive power, or its SINE or COSINE. */
typedef struct {
  int variable, power;
} Feature;
