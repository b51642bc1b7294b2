/* The online estimator's update of one system, once its predictions have crossed a transition. The exported C and
 * fe_fast's C++ kernel both include this text, after they define the type Real. */

/* n is coefficient_count, d is state_dim and W is window_count. Times and states are scaled. */
typedef struct {
  int state_dim, window_count, coefficient_count;
  int row_length;                                                /* of the coefficients */
  const Real *gains, *process_variances, *measurement_variances; /* [d] */
  const Real* prior_root;                                        /* [n][row_length] */
  double forgetting, window_duration, max_window_fraction, min_error_duration, points_per_window, step_tolerance;
  double outlier_threshold, min_noise_ratio, min_variance, min_error_variance;
} Objective;

/* Offsets are the coefficients' differences from their start, in standard deviations of the prior. The last of the
 * W + 1 predictions is the filter's, from which the windows restart. */
typedef struct {
  double* normal_equations; /* [n][n + 1]: J'W [J y] */
  double* residual_sums;    /* [2]: of the squared errors relative to training, and of their weights */
  double* offsets;          /* [n] */
  double* precision_root;   /* [n][n]: a lower Cholesky factor */
  Real* errors;             /* [W + 1][d]: each prediction's difference from the last measured state */
  Real* tangents;           /* [W + 1][d][n]: of the errors by the offsets */
  Real* ages;               /* [W], as fractions of a window */
  Real* filter_variance;    /* [d] */
} Posterior;

/* Four partial sums hide the latency of the additions. */
static double sum_products(const double* left, const double* right, int count) {
  double sums[4] = {0, 0, 0, 0};
  int i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int lane = 0; lane < 4; ++lane) sums[lane] += left[i + lane] * right[i + lane];
  }
  double sum = (sums[0] + sums[2]) + (sums[1] + sums[3]);
  for (; i < count; ++i) sum += left[i] * right[i];
  return sum;
}

/* Solves L y = vector in place, for the lower triangular factor L [n][n]. */
static void solve_lower(const double* factor, int n, double* vector) {
  for (int i = 0; i < n; ++i) vector[i] = (vector[i] - sum_products(factor + i * n, vector, i)) / factor[i * n + i];
}

/* Solves L' y = vector in place. */
static void solve_upper(const double* factor, int n, double* vector) {
  for (int i = n - 1; i >= 0; --i) {
    vector[i] /= factor[i * n + i];
    for (int j = 0; j < i; ++j) vector[j] -= factor[i * n + j] * vector[i];
  }
}

/* The errors' variance, relative to that in training and at least as large. */
static double get_variance_scale(const Posterior* posterior) {
  const double scale = posterior->residual_sums[0] / (posterior->residual_sums[1] + 1);
  return scale < 1 ? 1 : scale;
}

/* Adds the prior's precision, which is the identity, and computes precision_root and offsets. */
static void solve_normal_equations(int n, const Posterior* posterior) {
  const double inverse_scale = 1 / get_variance_scale(posterior);
  double ridge = 1; /* a larger one keeps a huge Gram matrix positive definite */
  for (int i = 0; i < n; ++i) {
    const double rounding_bound = DBL_EPSILON * n * n * posterior->normal_equations[i * (n + 1) + i] * inverse_scale;
    if (rounding_bound > ridge) ridge = rounding_bound;
  }
  for (int i = 0; i < n; ++i) {
    const double* equation = posterior->normal_equations + i * (n + 1);
    double* row = posterior->precision_root + i * n;
    for (int j = 0; j < i; ++j) {
      const double* earlier_row = posterior->precision_root + j * n;
      row[j] = (equation[j] * inverse_scale - sum_products(row, earlier_row, j)) / earlier_row[j];
    }
    row[i] = sqrt(equation[i] * inverse_scale + ridge - sum_products(row, row, i));
    posterior->offsets[i] = equation[n] * inverse_scale;
  }
  solve_lower(posterior->precision_root, n, posterior->offsets);
  solve_upper(posterior->precision_root, n, posterior->offsets);
}

/* Writes one error's tangents and then the error to row [n + 1], in standard deviations of training's errors. */
static void standardize_error(const Objective* objective, const Posterior* posterior, int window, int dim,
                              double duration, double* row) {
  const int n = objective->coefficient_count, index = window * objective->state_dim + dim;
  const double variance = (double)objective->process_variances[dim] * duration +
                          2 * (double)objective->measurement_variances[dim] + objective->min_error_variance;
  const double inverse_std = 1 / (sqrt(variance) * (double)objective->gains[dim]);
  for (int i = 0; i < n; ++i) row[i] = (double)posterior->tangents[index * n + i] * inverse_std;
  row[n] = (double)posterior->errors[index] * inverse_std;
}

/* Adds one window's errors, with a Student t weight that `previous` determines. */
static void add_window_errors(const Objective* objective, const Posterior* previous, int window, double duration,
                              double weight, double* row, const Posterior* next) {
  const int n = objective->coefficient_count;
  const double scale = get_variance_scale(previous);
  double distance = 0;
  for (int dim = 0; dim < objective->state_dim; ++dim) {
    standardize_error(objective, next, window, dim, duration, row);
    solve_lower(previous->precision_root, n, row);
    distance += row[n] * row[n] / (scale + sum_products(row, row, n));
  }
  distance /= objective->state_dim;
  const double robust_weight = weight / (1 + distance / objective->outlier_threshold);
  next->residual_sums[0] += robust_weight * scale * distance;
  next->residual_sums[1] += weight;

  for (int dim = 0; dim < objective->state_dim; ++dim) {
    standardize_error(objective, next, window, dim, duration, row);
    row[n] = sum_products(row, previous->offsets, n) - row[n];
    for (int i = 0; i < n; ++i) {
      double* equation = next->normal_equations + i * (n + 1);
      const double factor = robust_weight * row[i];
      for (int j = 0; j <= n; ++j) equation[j] += factor * row[j];
    }
  }
}

/* Moves the predictions with the offsets, to first order. */
static void correct_predictions(const Objective* objective, const Posterior* previous, const Posterior* next) {
  const int n = objective->coefficient_count;
  for (int index = 0; index < (objective->window_count + 1) * objective->state_dim; ++index) {
    double change = 0;
    for (int i = 0; i < n; ++i) {
      change += (double)next->tangents[index * n + i] * (next->offsets[i] - previous->offsets[i]);
    }
    next->errors[index] += (Real)change;
  }
}

/* The measurements' variance, or 0 if it is negligible at the step dt. */
static double get_filter_noise(const Objective* objective, int dim, double dt) {
  const double variance = (double)objective->measurement_variances[dim];
  return variance <= objective->min_noise_ratio * (double)objective->process_variances[dim] * dt ? 0 : variance;
}

/* The number of predictions that must cross a transition. Without measurement noise, the filter's estimate is the
 * measurement, whatever its prediction is. */
static int count_needed_predictions(const Objective* objective, double dt) {
  for (int dim = 0; dim < objective->state_dim; ++dim) {
    if (get_filter_noise(objective, dim, dt) != 0) return objective->window_count + 1;
  }
  return objective->window_count;
}

/* One step of a Kalman filter for each state on its own. */
static void update_filter(const Objective* objective, const Posterior* previous, double dt, int continues_run,
                          const Posterior* next) {
  const int d = objective->state_dim, n = objective->coefficient_count;
  Real* errors = next->errors + objective->window_count * d;
  for (int dim = 0; dim < d; ++dim) {
    const double measurement = get_filter_noise(objective, dim, dt);
    const double variance = continues_run ? (double)previous->filter_variance[dim] : measurement;
    const double predicted_variance = variance + (double)objective->process_variances[dim] * dt;
    const double kept_fraction = measurement / (predicted_variance + measurement + objective->min_variance);
    errors[dim] = isfinite(errors[dim]) ? (Real)kept_fraction * errors[dim] : 0;
    next->filter_variance[dim] = (Real)(kept_fraction * predicted_variance);
  }
  memset(next->tangents + objective->window_count * d * n, 0, d * n * sizeof(Real));
}

/* Restarts each window that is complete from the filter's estimate. */
static void advance_windows(const Objective* objective, const Posterior* previous, double window_fraction,
                            int continues_run, const Posterior* next) {
  const int d = objective->state_dim, n = objective->coefficient_count;
  for (int window = 0; window < objective->window_count; ++window) {
    const double earlier_age =
        continues_run ? (double)previous->ages[window] : (double)window / objective->window_count;
    double age = earlier_age + window_fraction;
    if (age >= 1 - objective->step_tolerance) {
      memcpy(next->errors + window * d, next->errors + objective->window_count * d, d * sizeof(Real));
      memset(next->tangents + window * d * n, 0, d * n * sizeof(Real));
      age = fmod(fmax(age - 1, 0), 1);
    }
    next->ages[window] = (Real)age;
  }
}

/* On entry, next has the errors and tangents after the transition. This writes all the rest of it, except the upper
 * triangle of precision_root, and returns whether it is finite. workspace is [n + 1]. */
static int add_transition_errors(const Objective* objective, const Posterior* previous, double dt, int continues_run,
                                 double* workspace, const Posterior* next) {
  const int n = objective->coefficient_count;
  const double forgetting = objective->forgetting;
  /* A window is no longer than half of the memory. */
  const double window_fraction =
      fmax(fmin(dt / objective->window_duration, objective->max_window_fraction), 2 * (1 - forgetting));
  const double point_weight = continues_run ? fmin(objective->points_per_window * window_fraction, 1) : 1;
  /* Within a run, an error has built up over the earlier steps too, however short this one is. */
  const double duration = continues_run ? fmax(dt, objective->min_error_duration) : dt;

  for (int i = 0; i < 2; ++i) next->residual_sums[i] = forgetting * previous->residual_sums[i];
  for (int i = 0; i < n * (n + 1); ++i) next->normal_equations[i] = forgetting * previous->normal_equations[i];
  for (int window = 0; window < objective->window_count; ++window) {
    add_window_errors(objective, previous, window, duration, point_weight / objective->window_count, workspace, next);
  }
  solve_normal_equations(n, next);
  correct_predictions(objective, previous, next);
  update_filter(objective, previous, dt, continues_run, next);
  advance_windows(objective, previous, window_fraction, continues_run, next);

  int is_finite = 1;
  for (int i = 0; i < n; ++i) is_finite &= isfinite(next->offsets[i]) != 0;
  for (int i = 0; i < n * (n + 1); ++i) is_finite &= isfinite(next->normal_equations[i]) != 0;
  return is_finite;
}

static void apply_offsets(const Objective* objective, const Real* start, const double* offsets, Real* coefficients) {
  const int row_length = objective->row_length;
  for (int i = 0; i < objective->coefficient_count; ++i) {
    const double* row_offsets = offsets + i - i % row_length;
    double change = 0;
    for (int j = 0; j < row_length; ++j) change += (double)objective->prior_root[i * row_length + j] * row_offsets[j];
    coefficients[i] = start[i] + (Real)change;
  }
}
