/* The step and its Jacobians in the data's units. Offsets are removed in double precision. */

/* A scaled state or difference of states, in [-pi, pi) if the dimension is an angle. */
static float wrap_angle(int dim, double value) {
  const double pi = 3.14159265358979323846;
  return (float)(IS_ANGLE[dim] ? value - 2 * pi * floor((value + pi) / (2 * pi)) : value);
}

static float scale_state(int dim, float value) {
  return IS_FREE[dim] ? 0 : wrap_angle(dim, ((double)value - CENTERS[dim]) / SCALES[dim]);
}

static float scale_control(int index, float value) {
  return (float)(((double)value - CENTERS[STATE_DIM + index]) / SCALES[STATE_DIM + index]);
}

/* The fraction of the interval from 0 to length that lies before time. */
static double get_fraction_before(double time, double length) {
  if (time <= 0) return 0;
  return time >= length ? 1 : time / length;
}

/* The weight of u's control number `source` in the mean control from start to start + length, delayed by `delay`
 * sample intervals. Control 0 is held from time 0, and each other one for one sample interval before its successor. */
static float get_history_weight(int delay, int source, double start, double length) {
  const double source_start = (delay - source) * HISTORY_DELAY - start;
  const double source_end = (delay - source + 1) * HISTORY_DELAY - start;
  const double before_end = source == 0 ? 1 : get_fraction_before(source_end, length);
  return (float)(before_end - get_fraction_before(source_start, length));
}

/* The state's change over one part of dt, with the Jacobian with respect to u's own entries. */
static void integrate_part(const Operands* operands, Dual* change) {
  Operands delayed = *operands;
  float* controls = delayed.variables + STATE_DIM;
  memset(controls, 0, (COEFFICIENT_OFFSET - STATE_DIM) * sizeof *controls);
  for (int delay = 0; delay <= PLANT_CONTROL_HISTORY; ++delay) {
    for (int source = 0; source <= delay; ++source) {
      const float weight = get_history_weight(delay, source, operands->elapsed, operands->dt);
      const float* control = operands->variables + STATE_DIM + source * CONTROL_DIM;
      add_scaled(controls + delay * CONTROL_DIM, weight, control, CONTROL_DIM);
    }
  }
  Dual local;
  integrate_interval(&delayed, &local);
  *change = local;
  if (!operands->needs_jacobian) return;
  for (int i = 0; i < STATE_DIM; ++i) {
    float* gradient = change->jacobian[i] + STATE_DIM;
    memset(gradient, 0, (COEFFICIENT_OFFSET - STATE_DIM) * sizeof *gradient);
    for (int delay = 0; delay <= PLANT_CONTROL_HISTORY; ++delay) {
      for (int source = 0; source <= delay; ++source) {
        const float weight = get_history_weight(delay, source, operands->elapsed, operands->dt);
        const float* local_gradient = local.jacobian[i] + STATE_DIM + delay * CONTROL_DIM;
        add_scaled(gradient + source * CONTROL_DIM, weight, local_gradient, CONTROL_DIM);
      }
    }
  }
}

/* The history changes within a dt that is longer than the sample interval, so dt is split into parts. */
static void integrate_with_history(Operands* operands, double dt, Dual* change) {
  const double part_count = count_parts(dt, HISTORY_DELAY);
  operands->dt = (float)(dt / part_count);
  if (dt < 0 || !(part_count * count_parts(operands->dt, STEP_LIMIT) <= PLANT_MAX_STEP_COUNT)) {
    fill_with_nan(change);
    return;
  }
  memset(change, 0, sizeof *change);
  for (int index = 0; index < part_count; ++index) {
    Dual increment;
    operands->elapsed = index * dt / part_count;
    evaluate_shifted(integrate_part, operands, 1, change, &increment);
    add_dual(operands, change, 1, &increment);
  }
}

/* Writes x_next, and the scaled change of the state. */
static void advance_state(const float* x, const float* u, const float* coefficients, float dt, int needs_jacobian,
                          float* x_next, Dual* change) {
  Operands operands = {.dt = (float)((double)dt / TIME_UNIT), .needs_jacobian = needs_jacobian};
  for (int i = 0; i < STATE_DIM; ++i) operands.variables[i] = scale_state(i, x[i]);
  for (int i = 0; i < PLANT_U_SIZE; ++i) operands.variables[STATE_DIM + i] = scale_control(i, u[i]);
  if (!coefficients || !HAS_COEFFICIENTS) coefficients = plant_default_coefficients;
  memcpy(operands.variables + COEFFICIENT_OFFSET, coefficients, COEFFICIENT_COUNT * sizeof *coefficients);
  if (PLANT_CONTROL_HISTORY > 0) {
    integrate_with_history(&operands, (double)dt / TIME_UNIT, change);
  } else {
    integrate_interval(&operands, change);
  }
  for (int i = 0; i < STATE_DIM; ++i) x_next[i] = (float)((double)x[i] + SCALES[i] * (double)change->value[i]);
}

void plant_step(const float* x, const float* u, const float* coefficients, float dt, float* x_next) {
  Dual change;
  advance_state(x, u, coefficients, dt, 0, x_next, &change);
}

void plant_linearize(const float* x, const float* u, const float* coefficients, float dt, float* x_next, float* a,
                     float* b) {
  Dual change;
  advance_state(x, u, coefficients, dt, 1, x_next, &change);
  for (int i = 0; i < STATE_DIM; ++i) {
    for (int j = 0; j < COEFFICIENT_OFFSET; ++j) {
      const float derivative = (float)((i == j) + (double)change.jacobian[i][j] * SCALES[i] / SCALES[j]);
      if (j < STATE_DIM) {
        a[i * STATE_DIM + j] = derivative;
      } else if (b) {
        b[i * PLANT_U_SIZE + j - STATE_DIM] = derivative;
      }
    }
  }
}
