/* All arrays are row-major and in the units of the training data.
 *
 *   x, x_next     [PLANT_STATE_DIM]. They may be the same array. Angles come back unwrapped.
 *   u             [PLANT_U_SIZE]: the control that is held during dt, followed by the PLANT_CONTROL_HISTORY earlier
 *                 controls, newest first and PLANT_SAMPLE_INTERVAL apart. NULL if the model has no controls.
 *   coefficients  [PLANT_COEFFICIENT_ROWS][PLANT_COEFFICIENT_COLUMNS], or NULL for plant_default_coefficients.
 *                 A NeuralODE does not read them.
 *
 * The functions use no heap and no mutable globals, so several threads may call them at once. */

/* The mean of the model's prior. */
extern const float plant_default_coefficients[PLANT_COEFFICIENT_COUNT];

/* Integrates over dt by RK4, in equal steps of at most PLANT_MAX_STEP. x_next is NaN if dt is not finite, needs more
 * than PLANT_MAX_STEP_COUNT steps, or is negative for a model with a control history. */
void plant_step(const float* x, const float* u, const float* coefficients, float dt, float* x_next);

/* plant_step, with the Jacobians a = d x_next / d x, [PLANT_STATE_DIM][PLANT_STATE_DIM], and b = d x_next / d u,
 * [PLANT_STATE_DIM][PLANT_U_SIZE]. b may be NULL. */
void plant_linearize(const float* x, const float* u, const float* coefficients, float dt, float* x_next, float* a,
                     float* b);
