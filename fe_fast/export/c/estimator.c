/* Recursive Gauss-Newton on staggered multi-step predictions, as in fe_fast's OnlineEstimator. */

enum { WINDOW_COUNT = PLANT_WINDOW_COUNT, ROW_LENGTH = PLANT_COEFFICIENT_COLUMNS };

static int is_all_finite(const float* values, int count) {
  for (int i = 0; i < count; ++i) {
    if (!isfinite(values[i])) return 0;
  }
  return 1;
}

static Objective make_objective(const plant_estimator* estimator) {
  const Objective objective = {
      .state_dim = STATE_DIM,
      .window_count = WINDOW_COUNT,
      .coefficient_count = COEFFICIENT_COUNT,
      .row_length = ROW_LENGTH,
      .gains = GAINS,
      .process_variances = PROCESS_VARIANCES,
      .measurement_variances = MEASUREMENT_VARIANCES,
      .prior_root = PRIOR_ROOT,
      .forgetting = estimator->forgetting,
      .window_duration = WINDOW_DURATION,
      .max_window_fraction = MAX_WINDOW_FRACTION,
      .min_error_duration = MIN_ERROR_DURATION,
      .points_per_window = POINTS_PER_WINDOW,
      .step_tolerance = STEP_TOLERANCE,
      .outlier_threshold = OUTLIER_THRESHOLD,
      .min_noise_ratio = MIN_NOISE_RATIO,
      .min_variance = MIN_VARIANCE,
      .min_error_variance = MIN_ERROR_VARIANCE,
  };
  return objective;
}

static Posterior get_pointers(plant_posterior* posterior) {
  const Posterior pointers = {
      .normal_equations = posterior->normal_equations,
      .residual_sums = posterior->residual_sums,
      .offsets = posterior->offsets,
      .precision_root = posterior->precision_root,
      .errors = posterior->errors,
      .tangents = posterior->tangents,
      .ages = posterior->ages,
      .filter_variance = posterior->filter_variance,
  };
  return pointers;
}

/* Carries one prediction's errors and tangents across the transition. */
static void advance_prediction(const Operands* transition, const float* measured_change, int index,
                               plant_posterior* posterior) {
  Operands operands = *transition;
  Dual change;
  float earlier_tangents[STATE_DIM][COEFFICIENT_COUNT];
  float* errors = posterior->errors + index * STATE_DIM;
  float* tangents = posterior->tangents + index * STATE_DIM * COEFFICIENT_COUNT;
  add_scaled(operands.variables, 1, errors, STATE_DIM);
  integrate_interval(&operands, &change);
  memcpy(earlier_tangents, tangents, sizeof earlier_tangents);
  for (int dim = 0; dim < STATE_DIM; ++dim, tangents += COEFFICIENT_COUNT) {
    errors[dim] += change.value[dim] - measured_change[dim];
    for (int j = 0; j < STATE_DIM; ++j) {
      add_scaled(tangents, change.jacobian[dim][j], earlier_tangents[j], COEFFICIENT_COUNT);
    }
    for (int i = 0; i < COEFFICIENT_COUNT; ++i) {
      const float derivative = change.jacobian[dim][COEFFICIENT_OFFSET + i];
      add_scaled(tangents + i - i % ROW_LENGTH, derivative, PRIOR_ROOT + i * ROW_LENGTH, ROW_LENGTH);
    }
  }
}

/* Computes estimator->candidate, and returns whether it is finite. */
static int build_candidate(plant_estimator* estimator, const Objective* objective, const Operands* transition,
                           const float* measured_change, int continues_run) {
  plant_posterior* candidate = &estimator->candidate;
  const Posterior previous = get_pointers(&estimator->posterior), next = get_pointers(candidate);
  double workspace[COEFFICIENT_COUNT + 1];
  *candidate = estimator->posterior;
  if (!continues_run) {
    memset(candidate->errors, 0, sizeof candidate->errors);
    memset(candidate->tangents, 0, sizeof candidate->tangents);
  }
  for (int index = 0; index < count_needed_predictions(objective, (double)transition->dt); ++index) {
    advance_prediction(transition, measured_change, index, candidate);
  }
  return add_transition_errors(objective, &previous, (double)transition->dt, continues_run, workspace, &next);
}

#if PLANT_CONTROL_HISTORY > 0
/* Records the transition's control, and appends the mean control over the transition at each delay. */
static void append_history(plant_estimator* estimator, Operands* transition) {
  float* controls = transition->variables + STATE_DIM;
  estimator->newest_index = (estimator->newest_index + 1) % PLANT_HISTORY_CAPACITY;
  if (estimator->past_count < PLANT_HISTORY_CAPACITY) ++estimator->past_count;
  estimator->past_dt[estimator->newest_index] = transition->dt;
  memcpy(estimator->past_controls[estimator->newest_index], controls, CONTROL_DIM * sizeof *controls);

  for (int delay = 1; delay <= PLANT_CONTROL_HISTORY; ++delay) {
    double start = delay * HISTORY_DELAY + (double)transition->dt; /* of a control, from the delayed transition's */
    double before_end = 1;
    for (int age = 0; before_end > 0; ++age) {
      const int index = (estimator->newest_index + PLANT_HISTORY_CAPACITY - age) % PLANT_HISTORY_CAPACITY;
      const int is_oldest = age == estimator->past_count - 1; /* it counts as held before its time */
      start -= (double)estimator->past_dt[index];
      const double before_start = is_oldest ? 0 : get_fraction_before(start, transition->dt);
      const float weight = (float)(before_end - before_start);
      add_scaled(controls + delay * CONTROL_DIM, weight, estimator->past_controls[index], CONTROL_DIM);
      before_end = before_start;
    }
  }
}
#endif

/* Returns whether the transition is plausible. */
static int scale_transition(const float* x, const float* x_next, float dt, const float* u, Operands* transition,
                            float* measured_change) {
  int is_in_range = 1;
  transition->dt = (float)((double)dt / TIME_UNIT);
  for (int dim = 0; dim < STATE_DIM; ++dim) {
    transition->variables[dim] = scale_state(dim, x[dim]);
    measured_change[dim] = wrap_angle(dim, ((double)x_next[dim] - (double)x[dim]) / SCALES[dim]);
    is_in_range &= IS_IGNORED[dim] || fabsf(transition->variables[dim]) <= (float)MAX_SCALED_INPUT;
    is_in_range &= fabsf(measured_change[dim]) <= (float)MAX_SCALED_INPUT;
  }
  for (int i = 0; i < CONTROL_DIM; ++i) {
    transition->variables[STATE_DIM + i] = scale_control(i, u[i]);
    is_in_range &= fabsf(transition->variables[STATE_DIM + i]) <= (float)MAX_SCALED_INPUT;
  }
  return is_in_range && transition->dt <= (float)GAP_THRESHOLD;
}

static void end_run(plant_estimator* estimator) {
  for (int dim = 0; dim < STATE_DIM; ++dim) estimator->posterior.last_x[dim] = NAN;
}

static plant_status skip_transition(plant_estimator* estimator) {
  end_run(estimator);
  ++estimator->skipped;
  return PLANT_STATUS_SKIPPED;
}

plant_status plant_init(plant_estimator* estimator, const float* coefficients, double forgetting) {
  float start[COEFFICIENT_COUNT]; /* a copy, since coefficients may point into the estimator */
  memcpy(start, coefficients ? coefficients : plant_default_coefficients, sizeof start);
  if (!IS_TRAINED) return PLANT_STATUS_UNTRAINED;
  if (!(forgetting > 0 && forgetting <= 1 && is_all_finite(start, COEFFICIENT_COUNT))) {
    return PLANT_STATUS_INVALID_ARGUMENT;
  }
  memset(estimator, 0, sizeof *estimator);
  memcpy(estimator->start, start, sizeof start);
  memcpy(estimator->coefficients, start, sizeof start);
  estimator->forgetting = forgetting;
  const Posterior posterior = get_pointers(&estimator->posterior);
  solve_normal_equations(COEFFICIENT_COUNT, &posterior);
  end_run(estimator);
  return PLANT_STATUS_OK;
}

plant_status plant_update(plant_estimator* estimator, const float* x, const float* x_next, float dt, const float* u) {
  Operands transition = {.needs_jacobian = 1};
  float measured_change[STATE_DIM];
  const int is_finite =
      is_all_finite(x, STATE_DIM) && is_all_finite(x_next, STATE_DIM) && is_all_finite(u, CONTROL_DIM) && isfinite(dt);
  if (is_finite && dt <= 0) return PLANT_STATUS_INVALID_ARGUMENT;
  const int is_valid = is_finite && scale_transition(x, x_next, dt, u, &transition, measured_change);
#if PLANT_CONTROL_HISTORY > 0
  if (is_valid) {
    append_history(estimator, &transition);
  } else {
    estimator->past_count = 0;
  }
#endif
  if (!is_valid) return skip_transition(estimator);

  int continues_run = 1;
  for (int dim = 0; dim < STATE_DIM; ++dim) continues_run &= x[dim] == estimator->posterior.last_x[dim];
  memcpy(transition.variables + COEFFICIENT_OFFSET, estimator->coefficients, sizeof estimator->coefficients);
  const Objective objective = make_objective(estimator);
  if (!build_candidate(estimator, &objective, &transition, measured_change, continues_run))
    return skip_transition(estimator);

  estimator->posterior = estimator->candidate;
  memcpy(estimator->posterior.last_x, x_next, sizeof estimator->posterior.last_x);
  apply_offsets(&objective, estimator->start, estimator->posterior.offsets, estimator->coefficients);
  return PLANT_STATUS_OK;
}

void plant_get_covariance(const plant_estimator* estimator, float* covariance) {
  for (int i = 0; i < COEFFICIENT_COUNT; ++i) {
    const int row_start = i - i % ROW_LENGTH;
    double vector[COEFFICIENT_COUNT] = {0};
    for (int j = 0; j < ROW_LENGTH; ++j) vector[row_start + j] = PRIOR_ROOT[i * ROW_LENGTH + j];
    solve_lower(estimator->posterior.precision_root, COEFFICIENT_COUNT, vector);
    solve_upper(estimator->posterior.precision_root, COEFFICIENT_COUNT, vector);
    for (int j = 0; j < ROW_LENGTH; ++j) {
      double sum = 0;
      for (int k = 0; k < ROW_LENGTH; ++k)
        sum += (double)PRIOR_ROOT[(row_start + j) * ROW_LENGTH + k] * vector[row_start + k];
      covariance[i * ROW_LENGTH + j] = (float)sum;
    }
  }
}
