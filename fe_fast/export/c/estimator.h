typedef enum {
  PLANT_STATUS_OK = 0,
  PLANT_STATUS_SKIPPED = 1, /* the transition is a gap, is not finite, or is far from all training data */
  PLANT_STATUS_INVALID_ARGUMENT = -1,
  PLANT_STATUS_UNTRAINED = -2
} plant_status;

/* Private. The source file describes the fields. */
typedef struct {
  double normal_equations[PLANT_COEFFICIENT_COUNT * (PLANT_COEFFICIENT_COUNT + 1)];
  double residual_sums[2];
  double offsets[PLANT_COEFFICIENT_COUNT];
  double precision_root[PLANT_COEFFICIENT_COUNT * PLANT_COEFFICIENT_COUNT];
  float last_x[PLANT_STATE_DIM]; /* NaN if the next transition starts a new run */
  float errors[(PLANT_WINDOW_COUNT + 1) * PLANT_STATE_DIM];
  float tangents[(PLANT_WINDOW_COUNT + 1) * PLANT_STATE_DIM * PLANT_COEFFICIENT_COUNT];
  float ages[PLANT_WINDOW_COUNT];
  float filter_variance[PLANT_STATE_DIM];
} plant_posterior;

/* The online estimator of one system. It holds no pointers, so assignment copies it. */
typedef struct {
  float coefficients[PLANT_COEFFICIENT_COUNT]; /* the current estimate, for plant_step */
  unsigned long skipped;                       /* the number of transitions that were ignored */

  /* Private. */
  float start[PLANT_COEFFICIENT_COUNT];
  double forgetting;
  plant_posterior posterior, candidate; /* an update builds the candidate, and commits it if it is finite */
#if PLANT_CONTROL_HISTORY > 0
  int past_count, newest_index; /* of a ring buffer of scaled steps and controls */
  float past_dt[PLANT_HISTORY_CAPACITY];
  float past_controls[PLANT_HISTORY_CAPACITY][PLANT_CONTROL_DIM];
#endif
} plant_estimator;

/* Starts from finite coefficients, or from plant_default_coefficients if they are NULL. forgetting is above 0 and at
 * most 1. Unless the result is PLANT_STATUS_OK, the estimator is unchanged. */
plant_status plant_init(plant_estimator* estimator, const float* coefficients, double forgetting);

/* Adds one transition, and updates estimator->coefficients. Predictions span several transitions as long as each x
 * equals the x_next before it. Only the first PLANT_CONTROL_DIM entries of u are read, since the estimator records the
 * earlier controls itself. A dt that is not positive gives PLANT_STATUS_INVALID_ARGUMENT and changes nothing. */
plant_status plant_update(plant_estimator* estimator, const float* x, const float* x_next, float dt, const float* u);

/* Of each row of the coefficients: [PLANT_COEFFICIENT_ROWS][PLANT_COEFFICIENT_COLUMNS][PLANT_COEFFICIENT_COLUMNS]. */
void plant_get_covariance(const plant_estimator* estimator, float* covariance);
