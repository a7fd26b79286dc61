// A block works on one slice at a time. Each thread has TURNS packs of WIDE entries of it, which
// stay in registers, so that several passes cost one pass over memory. With TURNS = 0 the slice is
// too long for that, and each pass reads it again.

// The words are the counts of slices and of inner slices and the length, then three for each array.
template <class T> INLINE T* slice_of(const word* w, int array, word slice) {
  const word* own = w + 3 + 3 * array;
  return reinterpret_cast<T*>(own[0] + slice / w[1] * own[1] + slice % w[1] * own[2]);
}

template <class T, int THREADS, int WIDE, int TURNS> struct Slicing {
  typedef T Real;
  typedef Pack<T, WIDE> Packed;
  static constexpr int wide = WIDE, turns = TURNS;

  // Calls work(turn, place) for each of this thread's packs.
  template <class Work> static INLINE void each(int length, Work work) {
    if (TURNS == 0)
      for (int place = threadIdx.x * WIDE; place < length; place += THREADS * WIDE) work(0, place);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      int place = (turn * THREADS + threadIdx.x) * WIDE;
      if (place < length) work(turn, place);
    }
  }

  static INLINE Packed& pack(T* slice, int place) { return *reinterpret_cast<Packed*>(slice + place); }

  template <class Op> static INLINE T reduce(T value, Op op) { return block_reduce<THREADS>(value, op); }

  struct Held {
    T* source;
    Packed kept[TURNS ? TURNS : 1];

    INLINE Held(T* slice, int length) : source(slice) {
      if (TURNS) each(length, [&](int turn, int place) { kept[turn] = pack(source, place); });
    }
    INLINE Packed operator()(int turn, int place) const { return TURNS ? kept[turn] : pack(source, place); }
  };
};

#define FOR_PACK(e) _Pragma("unroll") for (int e = 0; e < S::wide; ++e)
