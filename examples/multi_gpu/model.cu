// The example's model: a row times the head should give its target. One thread takes each column.

extern "C" __global__ void backward(const float* rows, const float* head, const float* targets,
                                    unsigned long long examples, float* row_gradients,
                                    float* head_gradient) {
  unsigned width = blockDim.x, column = threadIdx.x;
  float sum = 0;
  for (unsigned example = 0; example < examples; example++) {
    float error = -targets[example];
    for (unsigned k = 0; k < width; k++) error += rows[example * width + k] * head[k];
    row_gradients[example * width + column] = 2 * error / examples * head[column];
    sum += 2 * error / examples * rows[example * width + column];
  }
  head_gradient[column] = sum;
}

extern "C" __global__ void descend(float* head, const float* gradient) {
  head[threadIdx.x] -= 0.05f * gradient[threadIdx.x];
}
