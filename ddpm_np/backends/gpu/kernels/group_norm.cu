// GroupNorm of x (pixels, N C) in groups of `size` channels, then SILU and DROPOUT if they are 1.
// Each direction is three kernels: two sums over each strip, their means over each group (by
// finish_sums), and the result. Backward makes z and the dropout mask again from x and its moments.

constexpr uint64 GOLDEN = 0x9E3779B97F4A7C15ull;

INLINE uint64 scramble(uint64 z) {  // as in rng.py
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
    z = (z ^ z >> 27) * 0x94D049BB133111EBull;
    return z ^ z >> 31;
}

INLINE float sigmoid(float z) { return __fdividef(1, 1 + __expf(-z)); }

// `sums` is (strips, N, 2, C), and their means are (N, 2, groups).
INLINE void store_sums(float* sums, Strip strip, int C, Pack first, Pack second) {
    int c = strip.column % C;
    float* to = sums + 2 * (strip.at(strip.first) - c) + c;
    store(to, first), store(to + C, second);
}

// What the kernels that go from x to y, or back, are all told.
#define LAYER_PARAMETERS                                                                        \
    int threads, const real* __restrict__ x, const float* moments, const float* gamma,          \
    const float* beta, float eps, const uint64* keys, int label, int threshold, float boost,    \
    int pixels, int N, int C, int size

// Sets up a thread: its strip, and the constants of its channels.
#define LAYER_SETUP                                                                             \
    if (thread_id() >= threads) return;                                                         \
    Strip strip(threads, pixels, N * C);                                                        \
    int c = strip.column % C;                                                                   \
    uint64 key = DROPOUT ? scramble(keys[strip.column / C] ^ (label + 1) * GOLDEN) : 0;         \
    Channel channels[LANES];                                                                    \
    EACH(l, LANES) {                                                                            \
        const float* group = moments + (2 * strip.column - c + l) / size;                       \
        float mean = float(x[(strip.column + l) / size * size]) + group[0];                     \
        float inv_std = rsqrtf(fmaxf(group[C / size] - group[0] * group[0], 0) + eps);          \
        channels[l] = {mean, inv_std, gamma[c + l], beta[c + l]};                               \
    }

struct Channel {
    float mean, inv_std, gamma, beta;
    INLINE float x_hat(float x) const { return (x - mean) * inv_std; }
    INLINE float z(float x) const { return x_hat(x) * gamma + beta; }
    INLINE float dz(float x, float dy) const {
        float s = sigmoid(z(x));
        return SILU ? dy * s * (1 + z(x) * (1 - s)) : dy;
    }
};

// Random.chance for an image's values from `index` on: one hash holds four draws of 16 bits.
INLINE Pack drop(Pack values, uint64 key, uint64 index, int threshold, float boost) {
    uint64 draws = scramble(key + (index / 4 + 1) * GOLDEN) >> index % 4 * 16;
    if (DROPOUT)
        EACH(l, LANES) values.at[l] *= int(draws >> 16 * l & 0xffff) < threshold ? 0 : boost;
    return values;
}

// ---- Forward. Sums are of x minus its group's first value, so that a large mean costs no digits.

KERNEL norm_sums(int threads, const real* __restrict__ x, float* __restrict__ sums,
                 int pixels, int N, int C, int size) {
    if (thread_id() >= threads) return;
    Strip strip(threads, pixels, N * C);
    Pack origin, sum = {}, squares = {};
    EACH(l, LANES) origin.at[l] = float(x[(strip.column + l) / size * size]);
    EACH_ROW(pixel, strip) {
        Pack d = load(x + strip.at(pixel));
        add(d, origin, -1), add(sum, d);
        EACH(l, LANES) squares.at[l] += d.at[l] * d.at[l];
    }
    store_sums(sums, strip, C, sum, squares);
}

KERNEL norm_apply(LAYER_PARAMETERS, real* __restrict__ y) {
    LAYER_SETUP
    EACH_ROW(pixel, strip) {
        Pack values = load(x + strip.at(pixel));
        EACH(l, LANES) {
            float z = channels[l].z(values.at[l]);
            values.at[l] = SILU ? z * sigmoid(z) : z;
        }
        store(y + strip.at(pixel), drop(values, key, (int64)pixel * C + c, threshold, boost));
    }
}

// ---- Backward. The sums of dz and dz x_hat are also the terms of dbeta and dgamma.

KERNEL norm_backward_sums(LAYER_PARAMETERS, const real* __restrict__ dy, float* __restrict__ sums) {
    LAYER_SETUP
    Pack dbeta = {}, dgamma = {};
    EACH_ROW(pixel, strip) {
        Pack xs = load(x + strip.at(pixel));
        Pack d = drop(load(dy + strip.at(pixel)), key, (int64)pixel * C + c, threshold, boost);
        EACH(l, LANES) {
            float dz = channels[l].dz(xs.at[l], d.at[l]);
            dbeta.at[l] += dz, dgamma.at[l] += dz * channels[l].x_hat(xs.at[l]);
        }
    }
    store_sums(sums, strip, C, dbeta, dgamma);
}

// `via` holds the means of dx_hat and of dx_hat x_hat.
KERNEL norm_backward_apply(LAYER_PARAMETERS, const real* __restrict__ dy, const float* via,
                           real* __restrict__ dx) {
    LAYER_SETUP
    Pack via_mean, via_variance;
    EACH(l, LANES) {
        const float* group = via + (2 * strip.column - c + l) / size;
        via_mean.at[l] = group[0], via_variance.at[l] = group[C / size];
    }
    EACH_ROW(pixel, strip) {
        Pack xs = load(x + strip.at(pixel));
        Pack d = drop(load(dy + strip.at(pixel)), key, (int64)pixel * C + c, threshold, boost);
        EACH(l, LANES) {
            Channel channel = channels[l];
            float dx_hat = channel.dz(xs.at[l], d.at[l]) * channel.gamma;
            float taken = via_mean.at[l] + via_variance.at[l] * channel.x_hat(xs.at[l]);
            d.at[l] = (dx_hat - taken) * channel.inv_std;
        }
        store(dx + strip.at(pixel), d);
    }
}
