// training.descend in one pass over the flat vectors: clipping, Adam and the EMA.
// rate1 is 1 - beta1 and filled1 is 1 - beta1^step; likewise for beta2.
KERNEL descend(int threads, const float* __restrict__ grad, float* __restrict__ params,
               float* __restrict__ ema, float* __restrict__ m, float* __restrict__ v,
               const float* norm, float max_norm, float lr, float epsilon, float ema_rate,
               float rate1, float filled1, float rate2, float filled2) {
    int i = thread_id();
    if (i >= threads || !isfinite(*norm)) return;
    float g = grad[i] * fminf(1, max_norm / *norm);
    float mean = m[i] + rate1 * (g - m[i]), square = v[i] + rate2 * (g * g - v[i]);
    float param = params[i] - lr * (mean / filled1) / (sqrtf(square / filled2) + epsilon);
    ema[i] += ema_rate * (param - ema[i]);
    m[i] = mean, v[i] = square, params[i] = param;
}
