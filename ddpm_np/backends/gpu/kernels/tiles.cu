// Between a map (H, W, N, C) and its tiles (SIDE SIDE, down, across, N, padded), stored as TILE.

// MATRIX d MATRIX^T for each WINDOW x WINDOW piece d of the map. Pieces lie STEP apart, with zeros
// outside the map. A thread takes LANES channels of one tile.
KERNEL to_tiles(int threads, const real* __restrict__ x, TILE* __restrict__ tiles,
                int H, int W, int N, int C, int padded, int across) {
    constexpr float matrix[SIDE][WINDOW] = MATRIX;
    constexpr int halo = (WINDOW - STEP) / 2;
    int id = thread_id(), packs = padded / LANES;
    if (id >= threads) return;
    int c = id % packs * LANES, n = id / packs % N, tile = id / packs / N;
    int top = tile / across * STEP - halo, left = tile % across * STEP - halo;

    Pack lines[WINDOW][SIDE] = {};  // d MATRIX^T
    EACH(r, WINDOW) EACH(s, WINDOW) {
        int h = top + r, w = left + s;
        bool inside = 0 <= h && h < H && 0 <= w && w < W && c < C;
        Pack d = load_if(inside, x, ((int64)(h * W + w) * N + n) * C + c);
        EACH(j, SIDE) add(lines[r][j], d, matrix[j][s]);
    }
    EACH(i, SIDE) EACH(j, SIDE) {
        Pack sum = {};
        EACH(r, WINDOW) add(sum, lines[r][j], matrix[i][r]);
        store(tiles + ((int64)(i * SIDE + j) * threads + id) * LANES, sum);
    }
}

// The transpose of to_tiles, plus a bias unless that is null.
// A thread makes LANES channels of a STEP x STEP piece of the map. Where windows overlap, it
// gathers from the tiles around its own, so no two threads write to one place. Along each axis,
// column i of GATHER weighs entry ENTRY[i] of the tile that lies NEIGHBOUR[i] away.
KERNEL from_tiles(int threads, const TILE* __restrict__ tiles, real* __restrict__ y,
                  const float* bias, int bias_stride,
                  int H, int W, int N, int C, int padded, int down, int across) {
    constexpr float matrix[STEP][TERMS] = GATHER;
    constexpr int entry[TERMS] = ENTRY, neighbour[TERMS] = NEIGHBOUR;
    int id = thread_id(), packs = C / LANES;
    if (id >= threads) return;
    int c = id % packs * LANES, n = id / packs % N, tile = id / packs / N;
    int row = tile / across, column = tile % across;

    Pack piece[STEP][STEP] = {};
    EACH(i, TERMS) {
        Pack line[STEP] = {};
        EACH(j, TERMS) {
            int a = row + neighbour[i], b = column + neighbour[j];
            bool inside = 0 <= a && a < down && 0 <= b && b < across;
            int64 source = ((int64)(entry[i] * SIDE + entry[j]) * down + a) * across + b;
            Pack term = load_if(inside, tiles, (source * N + n) * padded + c);
            EACH(s, STEP) add(line[s], term, matrix[s][j]);
        }
        EACH(r, STEP) EACH(s, STEP) add(piece[r][s], line[s], matrix[r][i]);
    }

    Pack shift = {};
    if (bias) EACH(l, LANES) shift.at[l] = bias[n * bias_stride + c + l];
    EACH(r, STEP) EACH(s, STEP) {
        add(piece[r][s], shift);
        int h = row * STEP + r, w = column * STEP + s;
        if (h < H && w < W) store(y + ((int64)(h * W + w) * N + n) * C + c, piece[r][s]);
    }
}
