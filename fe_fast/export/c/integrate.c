/* The mix of the nets, and its integration. Increments are summed apart from the state, which keeps their digits. */

typedef struct {
  float variables[VARIABLE_COUNT];
  float dt;
  double elapsed;     /* since the current control took effect; for a control history */
  int net;            /* for the functions of a single net */
  int needs_jacobian; /* if 0, no Dual's jacobian is computed */
} Operands;

typedef void DualFunction(const Operands* operands, Dual* result);

static void add_dual(const Operands* operands, Dual* sum, float factor, const Dual* term) {
  for (int i = 0; i < STATE_DIM; ++i) {
    sum->value[i] += factor * term->value[i];
    if (operands->needs_jacobian) add_scaled(sum->jacobian[i], factor, term->jacobian[i], VARIABLE_COUNT);
  }
}

/* Evaluates the function at state + factor * shift, and applies the chain rule through the shift. */
static void evaluate_shifted(DualFunction* function, const Operands* operands, float factor, const Dual* shift,
                             Dual* result) {
  Operands shifted = *operands;
  add_scaled(shifted.variables, factor, shift->value, STATE_DIM);
  function(&shifted, result);
  if (!operands->needs_jacobian) return;
  for (int i = 0; i < STATE_DIM; ++i) {
    float state_gradient[STATE_DIM];
    memcpy(state_gradient, result->jacobian[i], sizeof state_gradient);
    for (int j = 0; j < STATE_DIM; ++j) {
      add_scaled(result->jacobian[i], factor * state_gradient[j], shift->jacobian[j], VARIABLE_COUNT);
    }
  }
}

static void compute_rk4_increment(DualFunction* field, const Operands* operands, Dual* increment) {
  static const float nodes[4] = {0, 0.5f, 0.5f, 1}, weights[4] = {1.0f / 6, 1.0f / 3, 1.0f / 3, 1.0f / 6};
  Dual stages[2]; /* each stage depends only on the one before */
  memset(increment, 0, sizeof *increment);
  for (int index = 0; index < 4; ++index) {
    Dual* stage = &stages[index % 2];
    if (index == 0) {
      field(operands, stage);
    } else {
      evaluate_shifted(field, operands, nodes[index] * operands->dt, &stages[1 - index % 2], stage);
    }
    add_dual(operands, increment, weights[index] * operands->dt, stage);
  }
}

/* The sum of term over the nets, weighted by the coefficients and the output gain. */
static void mix_nets(DualFunction* term, const Operands* operands, Dual* sum) {
  Operands net_operands = *operands;
  memset(sum, 0, sizeof *sum);
  for (int net = 0; net < NET_COUNT; ++net) {
    Dual result;
    net_operands.net = net;
    term(&net_operands, &result);
    for (int i = 0; i < STATE_DIM; ++i) {
      const int variable = COEFFICIENT_OFFSET + (PLANT_COEFFICIENT_ROWS > 1 ? i * NET_COUNT : 0) + net;
      const float factor = IS_BASIS ? OUTPUT_GAINS[i] * operands->variables[variable] : OUTPUT_GAINS[i];
      sum->value[i] += factor * result.value[i];
      if (!operands->needs_jacobian) continue;
      add_scaled(sum->jacobian[i], factor, result.jacobian[i], VARIABLE_COUNT);
      if (IS_BASIS) sum->jacobian[i][variable] += OUTPUT_GAINS[i] * result.value[i];
    }
  }
}

static void evaluate_net(const Operands* operands, Dual* result) {
  Tape tape;
  run_forward_pass(operands->net, operands->variables, &tape, result->value);
  if (!operands->needs_jacobian) return;
  memset(result->jacobian, 0, sizeof result->jacobian);
  for (int i = 0; i < STATE_DIM; ++i) {
    if (MIXES_INCREMENTS || OUTPUT_GAINS[i] != 0) run_backward_pass(operands->net, &tape, i, result->jacobian[i]);
  }
}

static void evaluate_field(const Operands* operands, Dual* rate) {
  mix_nets(evaluate_net, operands, rate);
  if (operands->needs_jacobian) {
    add_physics_with_jacobian(operands->variables, rate);
  } else {
    add_physics(operands->variables, rate);
  }
}

static void compute_net_increment(const Operands* operands, Dual* increment) {
  compute_rk4_increment(evaluate_net, operands, increment);
}

static void compute_increment(const Operands* operands, Dual* increment) {
  if (MIXES_INCREMENTS) {
    mix_nets(compute_net_increment, operands, increment);
  } else {
    compute_rk4_increment(evaluate_field, operands, increment);
  }
}

/* The number of equal parts of at most max_length in dt. NaN and infinity propagate. */
static double count_parts(double dt, double max_length) {
  const double count = ceil(fabs(dt) / max_length - STEP_TOLERANCE);
  return count < 1 ? 1 : count;
}

static void fill_with_nan(Dual* dual) {
  for (int i = 0; i < STATE_DIM; ++i) {
    dual->value[i] = NAN;
    for (int j = 0; j < VARIABLE_COUNT; ++j) dual->jacobian[i][j] = NAN;
  }
}

/* The state's change over operands->dt, in steps of at most STEP_LIMIT. */
static void integrate_interval(const Operands* operands, Dual* change) {
  const double step_count = count_parts(operands->dt, STEP_LIMIT);
  if (!(step_count <= PLANT_MAX_STEP_COUNT)) {
    fill_with_nan(change);
    return;
  }
  Operands step_operands = *operands;
  step_operands.dt /= (float)step_count;
  compute_increment(&step_operands, change);
  for (int index = 1; index < step_count; ++index) {
    Dual increment;
    evaluate_shifted(compute_increment, &step_operands, 1, change, &increment);
    add_dual(operands, change, 1, &increment);
  }
}
