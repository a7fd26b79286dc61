// `dnnlib.softmax` has the formulas. The last two words are alpha and beta.

template <class S, class T> INLINE void store(T* out, int place, typename S::Packed result, T alpha, T beta) {
  FOR_PACK(e) result.at[e] *= alpha;
  if (beta != 0) {
    typename S::Packed old = S::pack(out, place);
    FOR_PACK(e) result.at[e] += beta * old.at[e];
  }
  S::pack(out, place) = result;
}

template <class S, bool LOG> INLINE void softmax_forward(const word* w) {
  typedef typename S::Real T;
  const int length = w[2];
  const T alpha = as_float(w[9]), beta = as_float(w[10]);
  for (word slice = blockIdx.x; slice < w[0]; slice += gridDim.x) {
    const typename S::Held x(slice_of<T>(w, 0, slice), length);
    T top = -infinity(), sum = 0;
    S::each(length, [&](int turn, int place) {
      auto own = x(turn, place);
      FOR_PACK(e) top = Max()(top, own.at[e]);
    });
    top = S::reduce(top, Max());
    top = top == -infinity() ? 0 : top;
    S::each(length, [&](int turn, int place) {
      auto own = x(turn, place);
      FOR_PACK(e) sum += exponential(own.at[e] - top);
    });
    sum = S::reduce(sum, Sum());
    sum = sum == 0 ? 1 : sum;
    const T last = LOG ? logarithm(sum) : 1 / sum;
    T* y = slice_of<T>(w, 1, slice);
    S::each(length, [&](int turn, int place) {
      auto own = x(turn, place);
      FOR_PACK(e) own.at[e] = LOG ? (own.at[e] - top) - last : exponential(own.at[e] - top) * last;
      store<S>(y, place, own, alpha, beta);
    });
  }
}

template <class S, bool LOG> INLINE void softmax_backward(const word* w) {
  typedef typename S::Real T;
  const int length = w[2];
  const T alpha = as_float(w[12]), beta = as_float(w[13]);
  for (word slice = blockIdx.x; slice < w[0]; slice += gridDim.x) {
    const typename S::Held y(slice_of<T>(w, 0, slice), length), dy(slice_of<T>(w, 1, slice), length);
    T sum = 0;
    S::each(length, [&](int turn, int place) {
      auto out = y(turn, place), signal = dy(turn, place);
      FOR_PACK(e) sum += LOG ? signal.at[e] : out.at[e] * signal.at[e];
    });
    sum = S::reduce(sum, Sum());
    T* dx = slice_of<T>(w, 2, slice);
    S::each(length, [&](int turn, int place) {
      auto out = y(turn, place), g = dy(turn, place);
      FOR_PACK(e) g.at[e] = LOG ? g.at[e] - exponential(out.at[e]) * sum : out.at[e] * (g.at[e] - sum);
      store<S>(dx, place, g, alpha, beta);
    });
  }
}
