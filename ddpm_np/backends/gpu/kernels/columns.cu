// Column sums in two stages, and so in a fixed order: first over each strip.
KERNEL sum_strips(int threads, const real* __restrict__ x, float* __restrict__ sums,
                  int rows, int columns) {
    if (thread_id() >= threads) return;
    Strip strip(threads, rows, columns);
    Pack sum = {};
    EACH_ROW(row, strip) add(sum, load(x + strip.at(row)));
    store(sums + strip.at(strip.first), sum);
}

// Then a warp takes a group of `size` columns. Unless `weights` is null, it repeats every `period`.
KERNEL finish_sums(int threads, const float* sums, float* totals, int strips, int size,
                   float scale, const float* weights, int period) {
    if (thread_id() >= threads) return;
    int group = thread_id() / WARP, columns = threads / WARP * size;
    float total = 0;
    ACROSS_WARP(i, strips * size) {
        int column = group * size + i % size;
        float weight = weights ? weights[column % period] : 1;
        total += weight * sums[int64(i / size) * columns + column];
    }
    total = warp_sum(total);
    if (thread_id() % WARP == 0) totals[group] = scale * total;
}
