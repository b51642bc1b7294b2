/* One net and its Jacobian. */

/* Loops over blocks of this constant size are vectorised at -O2, without reordering any sum. */
enum { BLOCK_SIZE = 8 };

static float compute_dot_product(const float* a, const float* b, int count) {
  float partial_sums[BLOCK_SIZE] = {0};
  float sum = 0;
  int i = 0;
  for (; i + BLOCK_SIZE <= count; i += BLOCK_SIZE) {
    for (int lane = 0; lane < BLOCK_SIZE; ++lane) partial_sums[lane] += a[i + lane] * b[i + lane];
  }
  for (; i < count; ++i) sum += a[i] * b[i];
  for (int lane = 0; lane < BLOCK_SIZE; ++lane) sum += partial_sums[lane];
  return sum;
}

/* target += factor * source */
static void add_scaled(float* restrict target, float factor, const float* restrict source, int count) {
  int i = 0;
  for (; i + BLOCK_SIZE <= count; i += BLOCK_SIZE) {
    for (int lane = 0; lane < BLOCK_SIZE; ++lane) target[i + lane] += factor * source[i + lane];
  }
  for (; i < count; ++i) target[i] += factor * source[i];
}

/* Returns the activation's value and writes its derivative. NaN propagates. */
static float apply_activation(float x, float* derivative) {
#if defined(ACTIVATION_TANH)
  const float value = tanhf(x);
  *derivative = 1 - value * value;
  return value;
#elif defined(ACTIVATION_RELU)
  *derivative = x <= 0 ? 0.0f : 1.0f;
  return x <= 0 ? 0 : x;
#elif defined(ACTIVATION_SIGMOID)
  const float value = 1 / (1 + expf(-x));
  *derivative = value * (1 - value);
  return value;
#elif defined(ACTIVATION_SILU)
  const float gate = 1 / (1 + expf(-x));
  *derivative = gate * (1 + x * (1 - gate));
  return x * gate;
#elif defined(ACTIVATION_GELU)
  const float inverse_sqrt_2 = 0.70710678f, inverse_sqrt_2_pi = 0.39894228f;
  const float gate = erfcf(-x * inverse_sqrt_2) / 2;
  *derivative = gate + x * expf(-x * x / 2) * inverse_sqrt_2_pi;
  return x * gate;
#elif defined(ACTIVATION_SOFTPLUS)
  const float linear_threshold = 20;
  *derivative = 1 / (1 + expf(-x));
  return x > linear_threshold ? x : log1pf(expf(x));
#else
#error "the model's activation has no C implementation"
#endif
}

/* Returns the feature's value and writes its derivative. */
static float compute_feature(float x, int power, float* derivative) {
  if (power == SINE || power == COSINE) {
    *derivative = power == SINE ? cosf(x) : -sinf(x);
    return power == SINE ? sinf(x) : cosf(x);
  }
  const float lower_power = power == 1 ? 1 : powf(x, (float)(power - 1));
  *derivative = (float)power * lower_power;
  return lower_power * x;
}

/* derivatives[layer] holds the derivative of the feature or activation that produced each of the layer's inputs. */
typedef struct {
  float derivatives[LAYER_COUNT][MAX_WIDTH];
} Tape;

static void run_forward_pass(int net, const float* variables, Tape* tape, float* outputs) {
  float inputs[MAX_WIDTH] = {0}, sums[MAX_WIDTH] = {0};
  for (int i = 0; i < LAYERS[0].input_count; ++i) {
    inputs[i] = compute_feature(variables[FEATURES[i].variable], FEATURES[i].power, &tape->derivatives[0][i]);
  }
  for (int index = 0; index < LAYER_COUNT; ++index) {
    const Layer layer = LAYERS[index];
    const float *matrix = WEIGHTS[net] + layer.matrix_offset, *bias = WEIGHTS[net] + layer.bias_offset;
    if (index > 0) {
      for (int i = 0; i < layer.input_count; ++i) inputs[i] = apply_activation(sums[i], &tape->derivatives[index][i]);
    }
    for (int i = 0; i < layer.output_count; ++i) {
      sums[i] = bias[i] + compute_dot_product(matrix + i * layer.input_count, inputs, layer.input_count);
    }
  }
  memcpy(outputs, sums, STATE_DIM * sizeof *outputs);
}

/* Adds the gradient of one output to gradient[VARIABLE_COUNT]. */
static void run_backward_pass(int net, const Tape* tape, int output, float* gradient) {
  float grad_outputs[MAX_WIDTH] = {0};
  grad_outputs[output] = 1;
  for (int index = LAYER_COUNT - 1; index >= 0; --index) {
    const Layer layer = LAYERS[index];
    const float* matrix = WEIGHTS[net] + layer.matrix_offset;
    float grad_inputs[MAX_WIDTH] = {0};
    for (int i = 0; i < layer.output_count; ++i) {
      add_scaled(grad_inputs, grad_outputs[i], matrix + i * layer.input_count, layer.input_count);
    }
    for (int i = 0; i < layer.input_count; ++i) grad_outputs[i] = grad_inputs[i] * tape->derivatives[index][i];
  }
  for (int i = 0; i < LAYERS[0].input_count; ++i) gradient[FEATURES[i].variable] += grad_outputs[i];
}
