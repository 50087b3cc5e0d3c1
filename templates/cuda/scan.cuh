// Scans. A team takes a batch of packs at a time, in which each thread has a few *stretches* of
// neighbouring steps. A thread sums up each stretch, learns from the others what comes before it,
// and goes through it from there. Every thread of the block must take part.
#ifndef OPGEN_SCAN_CUH
#define OPGEN_SCAN_CUH

#include "reduce.cuh"
#include "warp.cuh"

namespace opgen {

struct Linear {};    // h = a * h + b
struct Previous {};  // The value of one step earlier, and 0 at the first.

// What some steps do to the value before them.
template <typename Op, typename T> struct Effect {
  T value;

  OPGEN_INLINE T on(T h) const { return Op::combine(h, value); }
  OPGEN_INLINE Effect after(Effect earlier) const { return {on(earlier.value)}; }
  template <typename F> OPGEN_INLINE Effect map(F f) const { return {f(value)}; }
};

template <typename T> struct Effect<Linear, T> {
  T factor, term;

  OPGEN_INLINE T on(T h) const {
    if constexpr (T(0.5) == T(0)) return plus(times(factor, h), term);
    else return fma(factor, h, term);
  }
  OPGEN_INLINE Effect after(Effect earlier) const { return {times(factor, earlier.factor), on(earlier.term)}; }
  template <typename F> OPGEN_INLINE Effect map(F f) const { return {f(factor), f(term)}; }
};

// TEAMS teams of SIZE threads, with BATCH packs each. No effect is wider than WIDEST bytes.
//
// Along a row, a stretch is a pack, and follows the last thread's stretch of the pack before. Down
// columns, it is one column of all the thread's packs, and each column is a chain of its own.
template <typename Loops, int SIZE, int TEAMS, int BATCH, int WIDEST, bool REVERSE> struct ScanTeams {
  static constexpr bool COLUMNS = Loops::COLUMNS, ALONE = SIZE == 1;
  static constexpr int STRETCHES = COLUMNS ? Loops::PACK : BATCH, STEPS = COLUMNS ? BATCH : Loops::PACK;
  static constexpr int CHAINS = COLUMNS ? STRETCHES : 1;
  // The threads of a team that share a warp are a group.
  static constexpr int APART = COLUMNS ? TEAMS : 1, MOST = APART < 32 ? 32 / APART : 1;
  static constexpr int GROUP = SIZE < MOST ? SIZE : MOST, GROUPS = SIZE / GROUP;

  // Of element v of the batch's pack s.
  static OPGEN_INLINE int stretch(int s, int v) { return COLUMNS ? v : s; }
  static OPGEN_INLINE int step(int s, int v) { return COLUMNS ? s : REVERSE ? STEPS - 1 - v : v; }
  static OPGEN_INLINE int chain(int stretch) { return COLUMNS ? stretch : 0; }

  // Whether it may count as a step. Whole packs that do not exist come after all that do.
  template <typename Spot> static OPGEN_INLINE bool counts(int v, const Spot& spot) {
    return Loops::WHOLE || COLUMNS || spot.has(v);
  }

  template <typename Spot> static OPGEN_INLINE bool is_first(int s, int v, const Spot& spot, bool first_pack) {
    if (Loops::WHOLE || COLUMNS) return step(s, v) == 0 && first_pack;
    return REVERSE ? spot.left == v + 1 : spot.lane == -v;
  }

  // Finds the value before and after each stretch, and moves `carry` on past the batch.
  template <bool COMPOSES = true, typename E, typename T>
  static OPGEN_INLINE void spread(E (&own)[STRETCHES], T (&carry)[CHAINS], T (&before)[STRETCHES], T (&after)[STRETCHES]) {
#pragma unroll
    for (int distance = 1; COMPOSES && distance < GROUP; distance *= 2) {
#pragma unroll
      for (int r = 0; r < STRETCHES; ++r) {
        const E earlier = own[r].map([&](T x) { return __shfl_up_sync(WARP, x, distance * APART); });
        if (member() >= distance) own[r] = own[r].after(earlier);
      }
    }
    if constexpr (GROUPS > 1) {
      __syncthreads();
#pragma unroll
      for (int r = 0; r < STRETCHES; ++r)
        if (member() == GROUP - 1) posted<E>(r, group()) = own[r];
      __syncthreads();
    }
#pragma unroll
    for (int r = 0; r < STRETCHES; ++r) {
      T& h = carry[chain(r)];
      T start = h;
      if constexpr (GROUPS > 1) {
#pragma unroll
        for (int g = 0; g < GROUPS; ++g) {
          if (g == group()) start = h;
          h = posted<E>(r, g).on(h);
        }
      }
      after[r] = own[r].on(start);
      if constexpr (GROUPS == 1) h = of_member(GROUP - 1, after[r]);
      const T neighbours = GROUP > 1 ? __shfl_up_sync(WARP, after[r], APART) : start;
      before[r] = member() ? neighbours : start;
    }
  }

  // The value before a stretch, as one thread after another takes `h` through its own.
  template <typename T, typename Through> static OPGEN_INLINE T in_turn(T& h, Through through) {
    T before = h;
#pragma unroll 1
    for (int g = 0; g < GROUPS; ++g) {
#pragma unroll 1
      for (int m = 0; m < GROUP && g == group(); ++m) {
        if (m == member()) before = h;
        h = of_member(m, through(h));
      }
      if constexpr (GROUPS > 1) {
        __syncthreads();
        if (g == group() && member() == 0) posted<T>(0, 0) = h;
        __syncthreads();
        h = posted<T>(0, 0);
      }
    }
    return before;
  }

  // In any of the threads that must take the same branches.
  static OPGEN_INLINE bool anywhere(bool condition) {
    if constexpr (GROUPS > 1) return __syncthreads_or(condition);
    else return __ballot_sync(WARP, condition);
  }

  // The bits that any thread of the team has set.
  static OPGEN_INLINE unsigned of_team(unsigned bits) {
#pragma unroll
    for (int distance = 1; distance < GROUP; distance *= 2) bits |= __shfl_xor_sync(WARP, bits, distance * APART);
    if constexpr (GROUPS > 1) {
      if (member() == 0) posted<unsigned>(0, group()) = bits;
      __syncthreads();
      for (int g = 0; g < GROUPS; ++g) bits |= posted<unsigned>(0, g);
    }
    return bits;
  }

 private:
  static OPGEN_INLINE int member() { return (COLUMNS ? threadIdx.y : threadIdx.x) % GROUP; }
  static OPGEN_INLINE int group() { return GROUPS > 1 ? (COLUMNS ? threadIdx.y : threadIdx.x) / GROUP : 0; }

  template <typename T> static OPGEN_INLINE T of_member(int m, T x) {
    return GROUP > 1 ? __shfl_sync(WARP, x, lane_in_warp() + (m - member()) * APART) : x;
  }

  template <typename E> static OPGEN_INLINE E& posted(int r, int g) {
    static_assert(sizeof(E) <= WIDEST);
    constexpr int BYTES = STRETCHES * GROUPS * TEAMS * WIDEST;
    const int at = COLUMNS ? (r * GROUPS + g) * TEAMS + threadIdx.x : (threadIdx.y * STRETCHES + r) * GROUPS + g;
    return static_cast<E*>(scratch<BYTES, Linear>())[at];
  }
};

// The total of the batches so far. A sum keeps what its roundings have lost.
template <typename Op, typename T, bool EXACT = T(0.5) == T(0)> struct Running {
  T total = Op::identity(T());
  OPGEN_INLINE void add(T part) { total = Op::combine(total, part); }
  OPGEN_INLINE T corrected(T part) const { return part; }
};

template <typename T> struct Running<Sum, T, false> {
  T total = 0, lost = 0;

  OPGEN_INLINE void add(T part) {
    const T sum = total + part, share = sum - total, error = (total - (sum - share)) + (part - share);
    if (fabs(error) < T(INF)) lost += error;
    total = sum;
  }
  OPGEN_INLINE T corrected(T part) const { return part + lost; }
};

// One scan of one row, or of one pack of columns. For each batch, a kernel puts in all the
// operands, lets it run, and gets the results.
template <typename Op, typename T, typename Teams> struct Carry {
  static constexpr int R = Teams::STRETCHES, STEPS = Teams::STEPS;
  Running<Op, T> running[Teams::CHAINS];
  T x[R][STEPS];

  template <typename Spot> OPGEN_INLINE void put(int s, int v, const Spot& spot, bool, T value) {
    x[Teams::stretch(s, v)][Teams::step(s, v)] = Teams::counts(v, spot) ? value : Op::identity(T());
  }

  OPGEN_INLINE void run() {
    Effect<Op, T> own[R];
    T batch[Teams::CHAINS], before[R], after[R];
#pragma unroll
    for (int r = 0; r < R; ++r) {
#pragma unroll
      for (int n = 1; n < STEPS; ++n) x[r][n] = Op::combine(x[r][n - 1], x[r][n]);
      own[r] = {x[r][STEPS - 1]}, batch[Teams::chain(r)] = Op::identity(T());
    }
    Teams::spread(own, batch, before, after);
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const auto& so_far = running[Teams::chain(r)];
      const T small = so_far.corrected(before[r]);
#pragma unroll
      for (int n = 0; n < STEPS; ++n) x[r][n] = Op::combine(so_far.total, Op::combine(small, x[r][n]));
    }
#pragma unroll
    for (int c = 0; c < Teams::CHAINS; ++c) running[c].add(batch[c]);
  }

  OPGEN_INLINE T get(int s, int v) const { return x[Teams::stretch(s, v)][Teams::step(s, v)]; }
};

template <typename T, typename Teams> struct Carry<Previous, T, Teams> {
  static constexpr int R = Teams::STRETCHES, STEPS = Teams::STEPS;
  struct Last { static OPGEN_INLINE T combine(T, T later) { return later; } };
  T carry[Teams::CHAINS] = {}, before[R], x[R][STEPS];

  template <typename Spot> OPGEN_INLINE void put(int s, int v, const Spot& spot, bool, T value) {
    x[Teams::stretch(s, v)][Teams::step(s, v)] = Teams::counts(v, spot) ? value : T(0);
  }

  OPGEN_INLINE void run() {
    Effect<Last, T> own[R];
    T after[R];
#pragma unroll
    for (int r = 0; r < R; ++r) own[r] = {x[r][STEPS - 1]};
    Teams::template spread<false>(own, carry, before, after);
  }

  OPGEN_INLINE T get(int s, int v) const {
    const int r = Teams::stretch(s, v), n = Teams::step(s, v);
    return n ? x[r][n - 1] : before[r];
  }
};

// A product of factors may overflow, underflow or cancel where the steps do not. So each thread
// checks that its steps lead to the value that the next thread starts from. If not, the team takes
// this batch one step after another.
template <typename T, typename Teams> struct Carry<Linear, T, Teams> {
  using Step = Effect<Linear, T>;
  static constexpr int R = Teams::STRETCHES, STEPS = Teams::STEPS, CHAINS = Teams::CHAINS;
  T carry[CHAINS] = {};
  Step x[R][STEPS];
  unsigned existing = 0;  // stretches

  template <typename Spot> OPGEN_INLINE void put(int s, int v, const Spot& spot, bool first_pack, T a, T b) {
    const int r = Teams::stretch(s, v);
    const Step step = {Teams::is_first(s, v, spot, first_pack) ? T(0) : a, b};
    // Past the end of a column, a step would be checked with those before it.
    const bool counts = Teams::COLUMNS ? Teams::ALONE || spot.exists() : Teams::counts(v, spot);
    x[r][Teams::step(s, v)] = counts ? step : Step{T(1), T(0)};
    if (Teams::COLUMNS ? s == 0 && spot.has(v) : v == 0 && spot.exists()) existing |= 1u << r;
  }

  OPGEN_INLINE void run() {
    T before[R];
    if constexpr (!Teams::ALONE) find(before);
#pragma unroll
    for (int r = 0; r < R; ++r) {
      T h = Teams::ALONE ? carry[Teams::chain(r)] : before[r];
#pragma unroll
      for (int n = 0; n < STEPS; ++n) x[r][n].term = h = x[r][n].on(h);
      if (Teams::ALONE) carry[Teams::chain(r)] = h;
    }
    existing = 0;
  }

  OPGEN_INLINE T get(int s, int v) const { return x[Teams::stretch(s, v)][Teams::step(s, v)].term; }

 private:
  OPGEN_INLINE T through(int r, T h) const {
#pragma unroll
    for (int n = 0; n < STEPS; ++n) h = x[r][n].on(h);
    return h;
  }

  OPGEN_INLINE void find(T (&before)[R]) {
    Step own[R];
    T start[CHAINS], after[R];
#pragma unroll
    for (int r = 0; r < R; ++r) {
      own[r] = x[r][0], start[Teams::chain(r)] = carry[Teams::chain(r)];
#pragma unroll
      for (int n = 1; n < STEPS; ++n) own[r] = x[r][n].after(own[r]);
    }
    Teams::spread(own, carry, before, after);
    if constexpr (T(0.5) != T(0)) {
      unsigned wrong = 0;  // chains
#pragma unroll
      for (int r = 0; r < R; ++r)
        if (existing >> r & 1 && !agrees(r, before[r], after[r])) wrong |= 1u << Teams::chain(r);
      if (!Teams::anywhere(wrong)) return;
      wrong = Teams::of_team(wrong);
#pragma unroll
      for (int r = 0; r < R; ++r) {
        const int c = Teams::chain(r);
        const T exact = Teams::in_turn(start[c], [&](T h) { return through(r, h); });
        if (wrong >> c & 1) before[r] = exact, carry[c] = start[c];
      }
    }
  }

  // After a NaN, all is NaN either way.
  OPGEN_INLINE bool agrees(int r, T before, T after) const {
    constexpr T SHARE = sizeof(T) == 4 ? 0x1p-10 : 0x1p-30, TINY = sizeof(T) == 4 ? 0x1p-100 : 0x1p-900;
    const T last = through(r, before), size = fabs(last) + fabs(x[r][0].term) + fabs(x[r][STEPS - 1].term);
    return before != before || last == after || fabs(last - after) < fma(size, SHARE, TINY);
  }
};

}  // namespace opgen

#endif
