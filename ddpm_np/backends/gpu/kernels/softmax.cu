// Softmax along rows of `length` values, a warp for each row.

KERNEL softmax(int threads, const float* __restrict__ scores, real* __restrict__ p, int length) {
    if (thread_id() >= threads) return;
    int64 row = (int64)(thread_id() / WARP) * length;
    float largest = scores[row], total = 0;
    ACROSS_WARP(i, length) largest = fmaxf(largest, scores[row + i]);
    largest = warp_max(largest);
    ACROSS_WARP(i, length) total += __expf(scores[row + i] - largest);
    float share = 1 / warp_sum(total);
    ACROSS_WARP(i, length) p[row + i] = real(__expf(scores[row + i] - largest) * share);
}

KERNEL softmax_backward(int threads, const float* __restrict__ dp, const real* __restrict__ p,
                        real* __restrict__ dscores, int length) {
    if (thread_id() >= threads) return;
    int64 row = (int64)(thread_id() / WARP) * length;
    float mean = 0;
    ACROSS_WARP(i, length) mean += dp[row + i] * float(p[row + i]);
    mean = warp_sum(mean);
    ACROSS_WARP(i, length) dscores[row + i] = real(float(p[row + i]) * (dp[row + i] - mean));
}
