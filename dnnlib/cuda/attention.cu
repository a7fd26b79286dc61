// `dnnlib.kernels.attention` has the formulas. A warp takes one query, or for dk and dv one key. Its lanes
// compute 32 scores at a time, and then divide the features of the sum that those weigh.

enum { SAMPLES, HEADS, QUERIES, KEYS, WIDTH, V_WIDTH, CAUSAL, KEY_HEADS, GROUP, FIRST_HEAD,
       MASK_ROWS, BIAS_HEADS, BIAS_ROWS, SCALE, KEEP, STATES, MASK, BIAS, DSCORES, STATISTICS,
       Q, K, V, Y, DQ, DK, DV };

template <class T> struct Statistics { T top, share, along; };  // max, 1 / Σ exp and Σ P∘G

// One query head of one sample, of arrays in C order. SHARE is the features that a lane may have.
template <class T, int SHARE> struct Head {
  const word* w;
  word sample, head, pair;
  int lane;

  INLINE Head(const word* words, word sample, word head)
      : w(words), sample(sample), head(head), pair(sample * w[HEADS] + head), lane(threadIdx.x % 32) {}

  INLINE T* row(int array, word number, word width) const { return reinterpret_cast<T*>(w[array]) + number * width; }
  INLINE T* of_query(int array, int i) const {
    return row(array, (sample * w[QUERIES] + i) * w[HEADS] + head, array == Y ? w[V_WIDTH] : w[WIDTH]);
  }
  INLINE T* of_key(int array, int j) const {
    const word number = (sample * w[KEYS] + j) * w[KEY_HEADS] + (w[FIRST_HEAD] + head) / w[GROUP];
    return row(array, number, array == V || array == DV ? w[V_WIDTH] : w[WIDTH]);
  }
  INLINE Statistics<T>& statistics(int i) const { return reinterpret_cast<Statistics<T>*>(w[STATISTICS])[pair * w[QUERIES] + i]; }
  INLINE int keys_for(int i) const { return w[CAUSAL] && i < w[KEYS] ? i + 1 : w[KEYS]; }

  static INLINE T dot(const T* a, const T* b, int length) {
    T sum = 0;
    for (int d = 0; d < length; ++d) sum += a[d] * b[d];
    return sum;
  }

  INLINE T score(int i, int j) const {
    const T* mask = reinterpret_cast<T*>(w[MASK]);
    if (mask && !(mask[(sample * w[MASK_ROWS] + i % w[MASK_ROWS]) * w[KEYS] + j] > 0)) return -infinity();
    const word number = (sample * w[BIAS_HEADS] + head % w[BIAS_HEADS]) * w[BIAS_ROWS] + i % w[BIAS_ROWS];
    const T bias = w[BIAS] ? row(BIAS, number, w[KEYS])[j] : 0;
    return T(as_float(w[SCALE])) * dot(of_query(Q, i), of_key(K, j), w[WIDTH]) + bias;
  }
  INLINE T probability(int i, int j, Statistics<T> s) const { return exponential(score(i, j) - s.top) * s.share; }

  INLINE T dropout(int i, int j) const {
    if (!w[STATES]) return 1;
    const word bits = mix(mix(reinterpret_cast<word*>(w[STATES])[pair], i), j);
    return leading_bits(bits, RANDOM_BITS) < as_float(w[KEEP]) * (1 << RANDOM_BITS) ? T(1 / as_float(w[KEEP])) : 0;
  }
  INLINE T signal(int i, int j) const { return dropout(i, j) * dot(of_query(Y, i), of_key(V, j), w[V_WIDTH]); }
  INLINE T score_gradient(int i, int j, Statistics<T> s) const {
    return probability(i, j, s) * (signal(i, j) - s.along);
  }

  INLINE Statistics<T> softmax(int i) const {
    T top = -infinity(), sum = 0;
    for (int j = lane; j < keys_for(i); j += 32) {
      const T own = score(i, j), higher = Max()(top, own);
      if (higher != -infinity()) sum = sum * exponential(top - higher) + exponential(own - higher);
      top = higher;
    }
    T highest = warp_reduce(top, Max());
    highest = highest == -infinity() ? 0 : highest;
    sum = warp_reduce(sum * exponential(top - highest), Sum());
    return {highest, sum == 0 ? 0 : 1 / sum, 0};
  }

  // sums += Σ weight(n) · vector(n), for n from `first` up to `stop`.
  template <class Weight, class Vector>
  INLINE void combine(T* sums, int width, int first, int stop, Weight weight, Vector vector) const {
    for (int start = first; start < stop; start += 32) {
      const T own = start + lane < stop ? weight(start + lane) : 0;
      for (int n = start; n < stop && n < start + 32; ++n) {
        const T shared = __shfl_sync(0xffffffffu, own, n - start), *terms = vector(n);
#pragma unroll
        for (int k = 0; k < SHARE; ++k)
          if (lane + 32 * k < width) sums[k] += shared * terms[lane + 32 * k];
      }
    }
  }
  INLINE void store(T* out, int width, const T* sums, T factor) const {
#pragma unroll
    for (int k = 0; k < SHARE; ++k)
      if (lane + 32 * k < width) out[lane + 32 * k] = factor * sums[k];
  }
};

// Calls work(sample, head, token) for this warp's share of so many heads and tokens.
template <class Work> INLINE void for_this_warp(const word* w, word heads, word tokens, Work work) {
  const word warp = (word(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  if (warp < w[SAMPLES] * heads * tokens) work(warp / tokens / heads, warp / tokens % heads, warp % tokens);
}

template <class T, int SHARE> INLINE void attention_forward(const word* w) {
  for_this_warp(w, w[HEADS], w[QUERIES], [&](word sample, word head, int i) {
    const Head<T, SHARE> h(w, sample, head);
    const auto s = h.softmax(i);
    T y[SHARE] = {};
    h.combine(y, w[V_WIDTH], 0, h.keys_for(i),
              [&](int j) { return h.probability(i, j, s) * h.dropout(i, j); },
              [&](int j) { return h.of_key(V, j); });
    h.store(h.of_query(Y, i), w[V_WIDTH], y, 1);
  });
}

// In both of these, Y holds dy. The first leaves the statistics for the second.
template <class T, int SHARE> INLINE void attention_backward_queries(const word* w) {
  for_this_warp(w, w[HEADS], w[QUERIES], [&](word sample, word head, int i) {
    const Head<T, SHARE> h(w, sample, head);
    auto s = h.softmax(i);
    for (int j = h.lane; j < h.keys_for(i); j += 32) s.along += h.probability(i, j, s) * h.signal(i, j);
    s.along = warp_reduce(s.along, Sum());
    if (h.lane == 0) h.statistics(i) = s;
    for (int j = h.lane; w[DSCORES] && j < w[KEYS]; j += 32)
      h.row(DSCORES, h.pair * w[QUERIES] + i, w[KEYS])[j] = j < h.keys_for(i) ? h.score_gradient(i, j, s) : 0;
    T dq[SHARE] = {};
    h.combine(dq, w[WIDTH], 0, h.keys_for(i),
              [&](int j) { return h.score_gradient(i, j, s); },
              [&](int j) { return h.of_key(K, j); });
    h.store(h.of_query(DQ, i), w[WIDTH], dq, as_float(w[SCALE]));
  });
}

template <class T, int SHARE> INLINE void attention_backward_keys(const word* w) {
  for_this_warp(w, w[KEY_HEADS], w[KEYS], [&](word sample, word key_head, int j) {
    const word start = key_head * w[GROUP] - w[FIRST_HEAD];  // of the group, whose heads may be elsewhere
    const int first = w[CAUSAL] ? j : 0;
    T dk[SHARE] = {}, dv[SHARE] = {};
    for (word head = start < 0 ? 0 : start; head < start + w[GROUP] && head < w[HEADS]; ++head) {
      const Head<T, SHARE> h(w, sample, head);
      h.combine(dk, w[WIDTH], first, w[QUERIES],
                [&](int i) { return h.score_gradient(i, j, h.statistics(i)); },
                [&](int i) { return h.of_query(Q, i); });
      h.combine(dv, w[V_WIDTH], first, w[QUERIES],
                [&](int i) { return h.probability(i, j, h.statistics(i)) * h.dropout(i, j); },
                [&](int i) { return h.of_query(Y, i); });
    }
    const Head<T, SHARE> h(w, sample, start);
    h.store(h.of_key(DK, j), w[WIDTH], dk, as_float(w[SCALE]));
    h.store(h.of_key(DV, j), w[V_WIDTH], dv, 1);
  });
}
