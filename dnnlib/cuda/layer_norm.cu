// `dnnlib.kernels.layer_norm` has the formulas. An array that is absent has the address 0.

// One float32 would round a large mean by more than the deviation, so `low` makes up for that.
template <class T> struct Normalizer {
  T high, t, low;

  INLINE Normalizer(double mean, double variance, double epsilon) : high(mean) {
    const double exact = 1 / sqrt(variance + epsilon);
    t = exact, low = (high - mean) * exact;
  }
  INLINE T operator()(T x) const { return (x - high) * t + low; }
};

template <class S, class T> INLINE typename S::Packed pack_or(T* slice, int place, T absent) {
  typename S::Packed own;
  FOR_PACK(e) own.at[e] = absent;
  if (slice) own = S::pack(slice, place);
  return own;
}

// The arrays are x, scale, bias, y, mean and variance.
template <class S> INLINE void layer_norm_forward(const word* w) {
  typedef typename S::Real T;
  const int length = w[2];
  T *scale = slice_of<T>(w, 1, 0), *bias = slice_of<T>(w, 2, 0);
  for (word slice = blockIdx.x; slice < w[0]; slice += gridDim.x) {
    const typename S::Held x(slice_of<T>(w, 0, slice), length);
    double* centre = slice_of<double>(w, 4, slice);
    T origin = 0, first = 0, second = 0;
    S::each(length, [&](int turn, int place) {
      auto own = x(turn, place);
      FOR_PACK(e) origin += own.at[e];
    });
    origin = centre ? S::reduce(origin, Sum()) / length : 0;
    S::each(length, [&](int turn, int place) {
      auto own = x(turn, place);
      FOR_PACK(e) first += own.at[e] - origin, second += (own.at[e] - origin) * (own.at[e] - origin);
    });
    const double shift = centre ? double(S::reduce(first, Sum())) / length : 0, mean = origin + shift;
    const double variance = Max()(double(S::reduce(second, Sum())) / length - shift * shift, 0.0);
    if (threadIdx.x == 0) *slice_of<double>(w, 5, slice) = variance;
    if (threadIdx.x == 0 && centre) *centre = mean;
    const Normalizer<T> normalized(mean, variance, as_float(w[21]));
    T* y = slice_of<T>(w, 3, slice);
    S::each(length, [&](int turn, int place) {
      auto own = x(turn, place), a = pack_or<S>(scale, place, T(1)), b = pack_or<S>(bias, place, T(0));
      FOR_PACK(e) own.at[e] = normalized(own.at[e]) * a.at[e] + b.at[e];
      S::pack(y, place) = own;
    });
  }
}

// A block's own terms of a sum over slices, in registers if they fit, and else in its row of `all`.
template <class S> struct Terms {
  typedef typename S::Real T;
  T* row;
  typename S::Packed kept[S::turns ? S::turns : 1];

  INLINE Terms(T* all, int length) : row(all ? all + word(blockIdx.x) * length : all) {
    if (row) S::each(length, [&](int turn, int place) { at(turn, place) = typename S::Packed{}; });
  }
  INLINE typename S::Packed& at(int turn, int place) { return S::turns ? kept[turn] : S::pack(row, place); }
  INLINE void store(int length) {
    if (row && S::turns) S::each(length, [&](int turn, int place) { S::pack(row, place) = kept[turn]; });
  }
};

// The arrays are x, dy, scale, mean, variance, dx, and the blocks' terms of dscale and dbias.
template <class S> INLINE void layer_norm_backward(const word* w) {
  typedef typename S::Real T;
  const int length = w[2];
  T* scale = slice_of<T>(w, 2, 0);
  Terms<S> dscale(slice_of<T>(w, 6, 0), length), dbias(slice_of<T>(w, 7, 0), length);
  for (word slice = blockIdx.x; slice < w[0]; slice += gridDim.x) {
    const typename S::Held x(slice_of<T>(w, 0, slice), length), dy(slice_of<T>(w, 1, slice), length);
    const double *centre = slice_of<double>(w, 3, slice), variance = *slice_of<double>(w, 4, slice);
    const Normalizer<T> normalized(centre ? *centre : 0, variance, as_float(w[27]));
    T total = 0, along = 0;
    S::each(length, [&](int turn, int place) {
      auto own = x(turn, place), signal = dy(turn, place), a = pack_or<S>(scale, place, T(1));
      FOR_PACK(e) {
        const T unit = normalized(own.at[e]), h = signal.at[e] * a.at[e];
        total += h, along += h * unit;
        if (dscale.row) dscale.at(turn, place).at[e] += signal.at[e] * unit;
        if (dbias.row) dbias.at(turn, place).at[e] += signal.at[e];
      }
    });
    total = centre ? S::reduce(total, Sum()) / length : 0, along = S::reduce(along, Sum()) / length;
    T* dx = slice_of<T>(w, 5, slice);
    S::each(length, [&](int turn, int place) {
      auto own = x(turn, place), signal = dy(turn, place), a = pack_or<S>(scale, place, T(1));
      FOR_PACK(e)
        own.at[e] = normalized.t * (signal.at[e] * a.at[e] - total - normalized(own.at[e]) * along);
      S::pack(dx, place) = own;
    });
  }
  dscale.store(length), dbias.store(length);
}
