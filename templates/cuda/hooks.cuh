// How a kernel runs a part of an op's function.
//
// The function computes one element, and has a numbered cut wherever the kernel may step in. Each
// pass of the kernel calls all of it, and says what it puts in and what it takes out:
//
//     softmax_forward<Real>(cuts(given<1>(max_x), wanted<2>(e)), x);
//
// The compiler drops whatever the wanted values do not depend on.
//
// The CPU's kernels use this file too. It follows the target's own header, for OPGEN_INLINE.
#ifndef OPGEN_HOOKS_CUH
#define OPGEN_HOOKS_CUH

namespace opgen {

// ---- For the kernel

template <int CUT, typename T> struct Given { const T& value; };
template <int CUT, int OPERAND, typename T> struct Wanted { T& value; };
template <typename... Each> struct Cuts : Each... {};

// The cut's result is `value`, which may be wanted from an earlier cut of the same call.
template <int CUT, typename T> OPGEN_INLINE Given<CUT, T> given(const T& value) { return {value}; }

// `value` receives one of the cut's operands.
template <int CUT, int OPERAND = 0, typename T>
OPGEN_INLINE Wanted<CUT, OPERAND, T> wanted(T& value) { return {value}; }

template <typename... Each> OPGEN_INLINE Cuts<Each...> cuts(Each... each) { return {each...}; }

namespace hooks {

// A pointer to the pass converts to the base for this cut if it has one, and else to void.
template <int CUT, int OPERAND, typename T, typename Value>
OPGEN_INLINE void take_out(const Wanted<CUT, OPERAND, T>* to, Value value) { to->value = value; }
template <int CUT, int OPERAND, typename Value> OPGEN_INLINE void take_out(const void*, Value) {}

template <int CUT, int OPERAND = 0, typename Pass, typename Value, typename... Rest>
OPGEN_INLINE void take_all_out(const Pass& pass, Value value, Rest... rest) {
  take_out<CUT, OPERAND>(&pass, value);
  if constexpr (sizeof...(rest) > 0) take_all_out<CUT, OPERAND + 1>(pass, rest...);
}

template <int CUT, typename T, typename Value>
OPGEN_INLINE T put_in(const Given<CUT, T>* from, Value) { return from->value; }
template <int CUT, typename Value>
OPGEN_INLINE Value put_in(const void*, Value value) { return value; }

}  // namespace hooks

// ---- For the op's function

// These differ only in name. The kernel does what the name says, between the call that wants the
// operands and the call that gives the result.
#define OPGEN_HOOK(name)                                                 \
  template <int CUT, typename Pass, typename Value, typename... Rest>    \
  OPGEN_INLINE auto name(const Pass& pass, Value value, Rest... rest) {  \
    hooks::take_all_out<CUT>(pass, value, rest...);                      \
    return hooks::put_in<CUT>(&pass, value);                             \
  }

OPGEN_HOOK(sum)
OPGEN_HOOK(amax)
OPGEN_HOOK(amin)
OPGEN_HOOK(split)      // One of an array's equal parts.
OPGEN_HOOK(concat)
OPGEN_HOOK(rearrange)  // The same elements, with axes moved, added or dropped.
OPGEN_HOOK(regroup)    // The same elements, with one axis as two, or two as one.
OPGEN_HOOK(slice)
OPGEN_HOOK(embed)      // The operand as a slice of zeros.
OPGEN_HOOK(gather)     // These two give 0 where there is no such element.
OPGEN_HOOK(shift)
OPGEN_HOOK(scatter)
OPGEN_HOOK(recur)
OPGEN_HOOK(cummax)
OPGEN_HOOK(keep)       // Needed again after a reduction: a kernel may keep it, or compute it anew.
OPGEN_HOOK(per_row)    // The same for all the elements of a row.
OPGEN_HOOK(output)

#undef OPGEN_HOOK

template <int CUT, typename Pass, typename Value>
OPGEN_INLINE Int argtopk(const Pass& pass, Value value) {
  hooks::take_all_out<CUT>(pass, value);
  return hooks::put_in<CUT>(&pass, Int(0));
}

}  // namespace opgen

#endif
